"""Two real ranks against one process. Starting ranks is slow, so one launch runs every case."""

import json
import multiprocessing
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

from tests.helpers import colour_overrides, load_policy, noise, read_metrics, relative_error
from vlm_rl import distributed
from vlm_rl.config import compose
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.errors import UserError
from vlm_rl.launch import launch
from vlm_rl.main import run_rank
from vlm_rl.models.shards import read_shards
from vlm_rl.models.weights import stored_names
from vlm_rl.settings import ModelSettings, Settings

TRAINED_VISION = "model.freeze_vision=false"
CASES = {
    # Rows alternate between no image and images, so one rank has none.
    "ppo": ("qwen3_vl", [TRAINED_VISION, "algorithm.kl_coef=0.1", "algorithm.ppo_epochs=2"]),
    "grpo_uneven": (
        "qwen2_5_vl",
        ["algorithm=grpo", "algorithm.ppo_epochs=2", "trainer.groups_per_batch=3", "backend.max_tokens_per_pack=80"],
    ),
    "idle_rank": ("idefics3", [TRAINED_VISION, "trainer.groups_per_batch=1", "backend.gradient_checkpointing=true"]),
    "lora": ("qwen3_vl_moe", ["algorithm=grpo", "model.lora.rank=2", "model.train_projector=true"]),
    "warm_ups": ("qwen2_vl", ["trainer.sft_steps=1", "algorithm.critic_warmup_steps=1", "algorithm.ppo_epochs=1"]),
    "plain": ("llava", [TRAINED_VISION, "algorithm=grpo", "trainer.groups_per_batch=3"]),
    "bfloat16": ("qwen3_vl", [TRAINED_VISION, "model.dtype=bfloat16", "algorithm.ppo_epochs=1"]),
}


class Jobs(list):
    def __call__(self, _):
        for settings in self:
            run_rank(settings)
            distributed.barrier()


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp")
    label = {"style": "rule", "ground_truth": "a"}
    rows = [
        {
            "data_source": "x",
            "prompt": user_prompt("Which?", count),
            "images": [noise(56, 56 + 30 * n, index) for n in range(count)],
            "ability": "",
            "reward_model": label,
            "extra_info": {"index": index},
        }
        for index, count in enumerate([0, 1, 2, 0, 0, 1])
    ]
    write_parquet(rows, root / "colours.parquet")

    def settings(case, name, *more):
        family, overrides = CASES[case]
        # A large eps keeps Adam from blowing up the rounding noise in gradients that are truly zero.
        common = ["trainer.total_steps=3", "data.shuffle=false", "optim.eps=1e-3", "eval.num_episodes=3"]
        return compose(colour_overrides(tiny(family), root / name, *common, *overrides, *more))

    for case in CASES:
        run_rank(settings(case, f"{case}_1"))
    run_rank(settings("ppo", "one_then_two", "trainer.total_steps=2"))
    jobs = [settings(case, f"{case}_2") for case in CASES]
    jobs += [settings("ppo", "one_then_two"), settings("ppo", "two_then_one", "trainer.total_steps=2")]
    launch(Jobs(jobs), replace(jobs[0], nproc=2))
    run_rank(settings("ppo", "two_then_one"))
    return root, settings


def weight_change(folder, settings):
    start = stored_names(load_policy(settings.model.path))
    weights = read_shards(folder / "checkpoints/step_3", "weights.safetensors")
    return torch.cat(
        [
            (weights[name] - start.get(name, torch.zeros(())).detach()).flatten()
            for name in sorted(weights)
            if "lora_A" not in name
        ]
    )


@pytest.mark.parametrize(
    ("case", "name"),
    [*((case, f"{case}_2") for case in CASES if case != "bfloat16"), ("ppo", "one_then_two"), ("ppo", "two_then_one")],
)
def test_two_ranks_equal_one_process(runs, case, name):
    root, settings = runs
    alone, shared = root / f"{case}_1", root / name
    for expected, actual in zip(read_metrics(alone), read_metrics(shared), strict=True):
        assert actual["loss/total"] == pytest.approx(expected["loss/total"], rel=1e-4, abs=1e-6)
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
        assert actual.get("parity/logprob_max_abs", 0) < 1e-4 and actual.keys() == expected.keys()
    replies = [pq.read_table(folder / "episodes")["reply_token_ids"] for folder in (alone, shared)]
    assert replies[0].to_pylist() == replies[1].to_pylist()
    assert json.loads((shared / "eval.json").read_text()) == json.loads((alone / "eval.json").read_text())
    assert relative_error(*(weight_change(folder, settings(case, name)) for folder in (shared, alone))) < 1e-3


def test_mixed_precision_keeps_float32_shards(runs):
    root, _ = runs
    [alone, shared] = (read_metrics(root / f"bfloat16_{ranks}")[0] for ranks in (1, 2))
    assert shared["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.05)
    weights = read_shards(root / "bfloat16_2/checkpoints/step_3", "weights.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


def fail_on_rank_one(_):
    if distributed.rank() == 1:
        raise UserError("rank one's own trouble " + "." * 100_000)
    distributed.barrier()


def test_a_rank_that_fails_ends_the_job_with_its_own_error():
    with pytest.raises(UserError, match="rank one's own trouble"):
        launch(fail_on_rank_one, Settings(nproc=2, model=ModelSettings(device="cpu")))
    assert not multiprocessing.active_children()
