"""Programs that replace a method that the trainer has stopped calling."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from vlm_rl.collector import Collector
from vlm_rl.distributed import barrier, merged, rank, shared_map
from vlm_rl.launch import launch

from tests.helpers import colour_overrides, read_metrics, train_colours, without_times
from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.config import compose
from vlm_rl.data.sampler import TaskSampler
from vlm_rl.main import run_rank
from vlm_rl.rollout.engine import Engine
from vlm_rl.trainer import Trainer

METHODS = {
    "advantages": Algorithm,
    "mini_batches": Algorithm,
    "update": FsdpBackend,
    "collect": Collector,
    "draw": TaskSampler,
    "learn": Trainer,
    "take_step": Trainer,
}
OPTIONS = ["algorithm=grpo", "algorithm.ppo_epochs=2", "trainer.groups_per_batch=3", "optim.eps=1e-3"]


class Patched(dict):
    def __call__(self, _):
        calls = {}
        for name, settings in self.items():
            spy = mock.Mock(wraps=getattr(METHODS[name], name))
            with mock.patch.object(METHODS[name], name, lambda *given, spy=spy, **more: spy(*given, **more)):
                run_rank(settings)
            calls[name] = spy.call_count
            barrier()
        assert shared_map(lambda own: [2 * one for one in own], [1, 2, 3], [5, 1, 1]) == [2, 4, 6]
        assert merged({rank(): "here"})[0] == "here"
        return calls


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_replaced_method_is_still_called_and_the_steps_are_the_same(tiny, tmp_path, ranks):
    jobs = Patched({name: compose(colour_overrides(tiny("qwen2_vl"), tmp_path / name, *OPTIONS)) for name in METHODS})
    calls = launch(jobs, replace(jobs["draw"], nproc=ranks))
    assert calls == dict.fromkeys(METHODS, 2) | {"update": 4}
    expected = without_times(train_colours(tiny("qwen2_vl"), tmp_path / "today", *OPTIONS))
    for name in METHODS:
        assert without_times(read_metrics(tmp_path / name)) == [
            pytest.approx(one, rel=1e-3, abs=2e-5) for one in expected
        ]


def test_a_renamed_method_may_be_overridden_under_its_older_name():
    class Own(Engine):
        generate = sync_weights = None

        def rest(self):
            return "asleep"

    assert Own().sleep() == "asleep"


def test_the_padded_cache_still_attends():
    from vlm_rl.rollout.kv_cache import GroupCache

    cache, (query, key, value) = GroupCache((1, 1, 16), torch.zeros(1), [3], [[0]]), torch.randn(3, 1, 1, 16)
    cache.make_room(1)
    prompt = cache.prompts[0].normal_()[:, 0, 0, :3]
    cache.begin_token()
    keys, values = torch.cat([prompt[0], key[0]]), torch.cat([prompt[1], value[0]])
    torch.testing.assert_close(cache(0, query, key, value, 0.3)[0], (query[0] @ keys.T * 0.3).softmax(-1) @ values)
