import re

import pytest

from tests.algorithms.batches import group
from tests.helpers import colour_overrides
from vlm_rl.check import check
from vlm_rl.check.signal import describe_signal
from vlm_rl.config import compose
from vlm_rl.tracking.metrics import summary_of


def red_rows_succeed(reply, task):
    return float(task.row.ground_truth == "a") if task.row.index < 6 else float(reply.token_ids[0] % 2)


def test_it_reports_the_shares_of_sampled_training_rows(tiny, tmp_path, capsys):
    reward = "env.rewards.colour._target_=tests.check.test_signal.red_rows_succeed"
    more = [reward, "+check.signal=true", "algorithm=grpo", "algorithm.group_size=24", "trainer.groups_per_batch=3"]
    check(compose(colour_overrides(tiny("idefics3"), tmp_path / "run", *more)))
    output = capsys.readouterr().out
    assert "8 training rows, with 24 samples each" in output and "RL has a signal" in output
    shares = dict(re.findall(r"(always|sometimes|never|rewards) \w+: +(\d+)%", output))
    assert shares == {"always": "38", "sometimes": "25", "never": "38", "rewards": "75"}
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rewards", "advice"),
    [((0, 0), "Add a warm start"), ((1, 1), "too easy"), ((0, 0.1), "partial credit"), ((0, 1), "has a signal")],
)
def test_the_advice_follows_the_shares(rewards, advice):
    summary = summary_of(group(*rewards))._replace(informative=len(set(rewards)) > 1)
    text = describe_signal([summary], 0)
    assert advice in text and ("warm start" in text) == (max(rewards) < 1)
