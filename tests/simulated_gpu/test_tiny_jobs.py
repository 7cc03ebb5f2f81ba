"""Whole jobs take their CUDA branches, in bfloat16 and with graphs. Each job combines several features."""

from importlib.util import find_spec
from string import ascii_letters
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import load_policy, read_metrics
from tests.processes import require
from tests.simulated_gpu import state
from tests.simulated_gpu.tiny_jobs import settings_for, train_and_verify
from vlm_rl.eval import evaluate
from vlm_rl.export import export
from vlm_rl.models.quantization import Nf4Linear
from vlm_rl.models.trained import ModelSource
from vlm_rl.testing.random_models import TINY_FAMILIES

KL, LORA, TOWER = "algorithm.kl_coef=0.1", "model.lora.rank=4", "model.freeze_vision=false"
RECOMPUTE, OFFLOAD = "backend.gradient_checkpointing=true", "backend.cpu_offload=true"
PPO = "algorithm=ppo algorithm.ppo_epochs=1 algorithm.entropy_coef=0.1"
ONE_STEP = "trainer.total_steps=1"
ANY_LETTER = f"sampling.stop=[{','.join(map(repr, ascii_letters))}]"  # a reply that is cut off ends its episode
TURNS = f"env._target_=tests.simulated_gpu.tiny_jobs.TwoTurns sampling.max_new_tokens=8 {ANY_LETTER}"
VIDEO = "+recipe=video_grpo data.train='drawn://video/train?rows=2' trainer.groups_per_batch=2"

JOBS = {
    "long replies and a small cache": (
        "qwen2_vl",
        f"{PPO} sampling.max_new_tokens=40 sampling.top_p=0.9 sampling.top_k=20 rollout.kv_cache_mb=1",
    ),
    "a trained tower and offload": ("qwen2_5_vl", f"{TOWER} {OFFLOAD} {KL} {RECOMPUTE}"),
    "video and LoRA": ("qwen3_vl", f"{VIDEO} {LORA} {KL} {RECOMPUTE}"),
    "experts": ("qwen3_vl_moe", f"{ONE_STEP} {TOWER}"),
    "turns and a warm start": ("idefics3", f"{TURNS} trainer.sft_steps=1"),
    "a second view": ("smolvlm", f"{ONE_STEP} algorithm=papo"),
    "sliding windows": ("gemma3", f"{TOWER} {RECOMPUTE}"),
    "tiles and LoRA with offload": ("internvl", f"{LORA} {OFFLOAD} algorithm.kl_coef=0"),
    "turns through recurrent layers": ("qwen3_5", f"{ONE_STEP} {TURNS}"),
    "recurrent layers and experts": ("qwen3_5_moe", f"{ONE_STEP} {LORA} {RECOMPUTE}"),
    "the plain path": ("llava", f"{ONE_STEP} {PPO}"),
    "Megatron": ("qwen2_5_vl", f"backend=megatron {TOWER} {KL} {RECOMPUTE}"),
}


def test_every_family_has_a_job():
    assert {family for family, _ in JOBS.values()} == set(TINY_FAMILIES)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_trains(on_gpu, tiny, tmp_path, job):
    family, overrides = JOBS[job]
    if "megatron" in overrides:
        pytest.importorskip("megatron", reason="install the megatron extra")
    outcome = on_gpu(train_and_verify, tiny(family), tmp_path / "run", *overrides.split())
    assert not outcome.faults, "\n".join(outcome.faults)
    if TURNS in overrides:
        assert read_metrics(tmp_path / "run")[-1]["env/second_turn"]
    assert outcome.counts["replay"] or family == "llava"
    assert (outcome.launches["_varlen_attn_backward"] and outcome.launches["paged attention"]) or family == "llava"


def train_on_a_t4(*arguments):
    with patch.object(state.options, "card", "T4"):
        train_and_verify(*arguments)


def test_a_t4_trains_a_4_bit_base_in_float16(on_gpu, tiny, tmp_path):
    require(find_spec("bitsandbytes"), "install the bitsandbytes extra")
    small = ("model.quantization=nf4", "optim.name=adamw_8bit", "model.lora.rank=64", ONE_STEP, KL, RECOMPUTE)
    outcome = on_gpu(train_on_a_t4, tiny("qwen2_5_vl"), tmp_path / "run", *small)
    assert not outcome.faults, "\n".join(outcome.faults)
    assert ModelSource.read(tmp_path / "run/checkpoints/step_1").dtype == "float16"
    assert outcome.counts["replay"] and outcome.launches["gemm_4bit"]


def load_in_4_bits(model):
    before = state.memory.peak = state.memory.now
    policy = load_policy(model, device="cuda", quantization="nf4")
    layers = [one.in_features * one.out_features for one in policy.modules() if isinstance(one, Nf4Linear)]
    assert state.memory.peak - state.memory.now <= 2 * 4 * max(layers) and state.memory.now - before < 4 * sum(layers)


def test_the_gpu_never_holds_the_unquantized_decoder(on_gpu, tiny):
    require(find_spec("bitsandbytes"), "install the bitsandbytes extra")
    outcome = on_gpu(load_in_4_bits, tiny("qwen2_vl", intermediate_size=2048, num_hidden_layers=4))
    assert not outcome.faults, "\n".join(outcome.faults)


def test_graphs_replay_the_real_triton_kernel(on_gpu, tiny, tmp_path):
    small = (ONE_STEP, "trainer.groups_per_batch=1", "sampling.max_new_tokens=3")
    outcome = on_gpu(train_and_verify, tiny("qwen2_vl", num_hidden_layers=1), tmp_path / "run", *small, interpret=True)
    assert not outcome.faults, "\n".join(outcome.faults)
    assert outcome.counts["replay"] and any(name.startswith("triton") for name in outcome.launches)


def resume_export_and_evaluate(model, folder, *overrides):
    train_and_verify(model, folder / "whole", *overrides)
    train_and_verify(model, folder / "resumed", *overrides, ONE_STEP)
    train_and_verify(model, folder / "resumed", *overrides)
    for run in ("whole", "resumed"):
        export(folder / run, folder / f"{run}_export")
    evaluate(settings_for(folder / "resumed_export", folder / "evaluation", "eval.num_episodes=2"))


def test_a_resumed_run_exports_the_weights_of_an_unbroken_one(on_gpu, tiny, tmp_path):
    outcome = on_gpu(resume_export_and_evaluate, tiny("qwen2_vl"), tmp_path, KL)
    assert not outcome.faults, "\n".join(outcome.faults)
    whole, resumed = (load_file(tmp_path / f"{run}_export/model.safetensors") for run in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole)
    assert (tmp_path / "evaluation/eval.json").exists()
