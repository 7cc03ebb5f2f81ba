"""Real ranks against one process. Starting ranks is slow, so one launch runs many cases."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pyarrow.parquet as pq
import pytest
import torch

from tests.helpers import Jobs, colour_overrides, load_policy, noise, read_metrics, relative_error
from vlm_rl.config import compose
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.job.launch import launch
from vlm_rl.main import run_rank, train
from vlm_rl.models.shards import read_shards
from vlm_rl.models.weights import stored_names

TRAINED_VISION = "model.freeze_vision=false"
CASES = {
    # Rows alternate between no image and images, so one rank has none.
    "ppo": ("qwen3_vl", [TRAINED_VISION, "algorithm.kl_coef=0.1", "algorithm.ppo_epochs=2"]),
    "grpo_uneven": (
        "qwen2_5_vl",
        ["algorithm=grpo", "algorithm.ppo_epochs=2", "trainer.groups_per_batch=3", "backend.max_tokens_per_pack=80"],
    ),
    "idle_rank": (
        "idefics3",
        [TRAINED_VISION, "algorithm.ppo_epochs=2", "trainer.groups_per_batch=1", "backend.gradient_checkpointing=true"],
    ),
    "lora": ("qwen3_vl_moe", ["algorithm=grpo", "model.lora.rank=2", "model.train_projector=true"]),
    "warm_ups": ("qwen2_vl", ["trainer.sft_steps=1", "algorithm.critic_warmup_steps=1", "algorithm.ppo_epochs=1"]),
    "plain": ("llava", [TRAINED_VISION, "algorithm=grpo", "trainer.groups_per_batch=3"]),
    "nf4": ("qwen2_vl", ["algorithm=grpo", "model.lora.rank=2", "model.quantization=nf4"]),
    "bfloat16": (
        "qwen3_vl",
        [TRAINED_VISION, "model.dtype=bfloat16", "algorithm.ppo_epochs=1", "trainer.total_steps=1"],
    ),
}
if not find_spec("bitsandbytes"):
    del CASES["nf4"]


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
        common = ["trainer.total_steps=3", "data.shuffle=false", "optim.eps=1e-3", "algorithm.group_size=3"]
        common += ["eval.num_episodes=3"] if case == "ppo" else []
        return compose(colour_overrides(tiny(family), root / name, *common, *overrides, *more))

    for case in CASES:
        run_rank(settings(case, f"{case}_1"))
    run_rank(settings("ppo", "one_then_two", "trainer.total_steps=2"))
    jobs = [settings(case, f"{case}_2") for case in CASES]
    jobs += [settings("ppo", "one_then_two"), settings("ppo", "two_then_one", "trainer.total_steps=2")]
    launch(Jobs(jobs), replace(jobs[0], nproc=2))
    run_rank(settings("ppo", "two_then_one"))
    hybrid = ["backend.shard_size=2", "backend.cpu_offload=true"]
    train(settings("grpo_uneven", "hybrid_then_offload", "nproc=4", *hybrid, "trainer.total_steps=2"))
    train(settings("grpo_uneven", "hybrid_then_offload", "backend.cpu_offload=true"))
    return root


def weight_change(folder, model, step=3):
    start = stored_names(load_policy(model))
    weights = read_shards(folder / f"checkpoints/step_{step}", "weights.safetensors")
    return torch.cat(
        [
            (weights[name] - start.get(name, torch.zeros(())).detach()).flatten()
            for name in sorted(weights)
            if "lora_A" not in name
        ]
    )


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *((case, f"{case}_2") for case in CASES if case != "bfloat16"),
        ("ppo", "one_then_two"),
        ("ppo", "two_then_one"),
        ("grpo_uneven", "hybrid_then_offload"),
    ],
)
def test_ranks_equal_one_process(tiny, runs, case, name):
    alone, shared = runs / f"{case}_1", runs / name
    for expected, actual in zip(read_metrics(alone), read_metrics(shared), strict=True):
        assert expected["grad_norm"] > 0
        assert actual["loss/total"] == pytest.approx(expected["loss/total"], rel=1e-4, abs=1e-6)
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
        assert actual.get("parity/logprob_max_abs", 0) < 1e-4 and actual.keys() == expected.keys()
    replies = [pq.read_table(folder / "episodes")["reply_token_ids"] for folder in (alone, shared)]
    assert replies[0].to_pylist() == replies[1].to_pylist()
    if case == "ppo":
        assert json.loads((shared / "eval.json").read_text()) == json.loads((alone / "eval.json").read_text())
    assert relative_error(*(weight_change(folder, tiny(CASES[case][0])) for folder in (shared, alone))) < 1e-3


def test_each_rank_writes_about_its_share_of_a_checkpoint(runs):
    sizes = [path.stat().st_size for path in sorted((runs / "ppo_2/checkpoints/step_3").glob("weights*"))]
    assert len(sizes) == 2 and min(sizes) > 0.7 * max(sizes)


def test_mixed_precision_keeps_float32_shards(runs):
    [alone, shared] = (read_metrics(runs / f"bfloat16_{ranks}")[0] for ranks in (1, 2))
    assert shared["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.05)
    weights = read_shards(runs / "bfloat16_2/checkpoints/step_1", "weights.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
