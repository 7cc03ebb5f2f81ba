"""Loss scaling in float16, and the 8-bit optimiser with real bitsandbytes."""

import math
from importlib.util import find_spec
from shutil import copytree
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import load_policy, mixed_rows, random_groups, relative_error, train_colours, train_on, without_times
from tests.processes import require
from vlm_rl.backends import loss_scale
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.errors import LastingFault, UserError
from vlm_rl.guards import Guards
from vlm_rl.models.devices import choose_device
from vlm_rl.models.weights import trained_weights
from vlm_rl.settings import OptimSettings, Settings, TrainerSettings


def stepper(folder, dtype="float32", rank=4, **optim):
    policy = load_policy(folder, rank=rank, dtype=dtype)
    backend = FsdpBackend(policy, Settings(optim=OptimSettings(**{"lr": 1e-3} | optim)), with_reference=False)
    groups = random_groups(policy.family, mixed_rows()[2:3])

    def step(factor):
        return train_on(backend, groups, lambda scores, *_: (factor * scores.logprobs.mean(), {}))

    def weights():
        return torch.cat([weight.detach().flatten() for weight in trained_weights(policy).values()])

    return step, weights


def test_an_overflow_skips_the_step_and_lowers_the_scale(tiny):
    step, weights = stepper(tiny("qwen3_vl"), "float16")
    before, guards, steps = weights(), Guards(TrainerSettings(), "float16"), []
    guards_see = [SimpleNamespace(episodes=[SimpleNamespace(reward=1.0, info={})])]
    while (metrics := step(1e3))["optim/skipped"]:
        assert torch.equal(weights(), before) and metrics["optim/overflow"] and len(steps) < 14
        guards.check(guards_see, metrics)
        steps.append(metrics)
    assert len(steps) > TrainerSettings().patience
    assert [one["optim/loss_scale"] for one in (*steps, metrics)] == [2**14 / 2**n for n in range(len(steps) + 1)]
    assert weights().isfinite().all() and not torch.equal(weights(), before)

    with pytest.raises(LastingFault, match="not finite"):  # no scale mends this one
        for _ in range(3):
            guards.check(guards_see, broken := step(math.nan))
    assert broken["optim/loss_scale"] == metrics["optim/loss_scale"]


def test_scaling_keeps_a_gradient_that_float16_would_lose(tiny, monkeypatch):
    def update(dtype):  # with such an epsilon, Adam's first step is the gradient times a constant
        step, weights = stepper(tiny("qwen3_vl"), dtype, eps=1.0, lr=1e6)
        before = weights().float()
        return step(1e-6)["grad_norm"], weights().float() - before

    (norm, expected), (scaled_norm, scaled) = update("float32"), update("float16")
    assert scaled_norm == pytest.approx(norm, rel=0.02) and relative_error(scaled, expected) < 0.05
    monkeypatch.setattr(loss_scale, "_START", 1.0)
    assert relative_error(update("float16")[1], expected) > 0.2


def test_an_evaluation_refuses_activations_that_overflow(tiny, tmp_path):
    weights = load_file(file := copytree(tiny("qwen3_vl"), tmp_path / "model") / "model.safetensors")
    save_file({name: one * (1e4 if "mlp" in name else 1) for name, one in weights.items()}, file, {"format": "pt"})
    with pytest.raises(UserError, match="overflow float16 on row"):
        train_colours(file.parent, tmp_path / "run", "model.dtype=float16", "eval.num_episodes=2")


def test_the_8_bit_optimiser_follows_adamw(tiny):
    require(find_spec("bitsandbytes"), "install the bitsandbytes extra")

    def update(name):
        step, weights = stepper(tiny("qwen2_vl"), rank=0, name=name, lr=1e-4, weight_decay=0.1, betas=[0.5, 0.9])
        before = weights()
        for factor in (1, -0.5, 2):
            step(factor)
        return weights() - before

    assert 1e-4 < relative_error(update("adamw_8bit"), update("adamw")) < 0.05


def test_embeddings_keep_32_bit_moments(tiny, tmp_path):
    require(find_spec("bitsandbytes"), "install the bitsandbytes extra")
    policy = load_policy(tiny("qwen2_vl"), dtype="bfloat16")
    backend = FsdpBackend(policy, Settings(optim=OptimSettings(name="adamw_8bit")), with_reference=False)
    train_on(backend, random_groups(policy.family, mixed_rows()[1:2]), lambda scores, *_: (scores.logprobs.sum(), {}))
    backend.save(tmp_path)
    state = load_file(tmp_path / "optimizer.safetensors")
    assert state["model.model.language_model.embed_tokens.weight:state1"].dtype == torch.float32
    assert state["model.model.language_model.layers.0.mlp.up_proj.weight:state1"].dtype == torch.uint8


def test_a_run_resumes_exactly_with_its_scale_and_8_bit_state(tiny, tmp_path, monkeypatch):
    require(find_spec("bitsandbytes"), "install the bitsandbytes extra")
    monkeypatch.setattr(loss_scale, "_START", 4.0)
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 2)

    def run(name, steps, optimiser="adamw_8bit"):
        words = "model.lora.rank=64 model.quantization=nf4 model.dtype=float16 algorithm.ppo_epochs=3"
        words += f" optim.name={optimiser} trainer.total_steps={steps}"
        return without_times(train_colours(tiny("qwen2_vl"), tmp_path / name, *words.split()))

    whole, _, resumed = run("whole", 2), run("resumed", 1), run("resumed", 2)
    assert resumed == whole and whole[1]["optim/loss_scale"] > whole[0]["optim/loss_scale"]
    for file in ("weights.safetensors", "optimizer.safetensors"):
        ours, theirs = (load_file(tmp_path / name / "checkpoints/step_2" / file) for name in ("resumed", "whole"))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert any(moment.dtype == torch.uint8 for moment in ours.values())
    with pytest.raises(UserError, match=r"optim\.name was adamw_8bit"):
        run("resumed", 3, "adamw")


def test_qwens_last_vision_block_may_overflow(tiny):
    policy = load_policy(tiny("qwen2_5_vl"), dtype="float16")
    policy.model.model.visual.blocks[-1].mlp.down_proj.bias.data[0] = torch.inf
    [features] = policy.image_features(policy.family.render(mixed_rows()[2]).images)
    assert features.isfinite().all()


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    answers = {"is_available": True, "get_arch_list": ["sm_75", "sm_120"], "get_device_capability": (7, 0)}
    for name, answer in (answers | {"get_device_name": "V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with pytest.raises(UserError, match="no kernels for this V100"):
        choose_device("auto")
