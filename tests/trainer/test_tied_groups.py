"""Steps in which every group's rewards tie."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import even_token_for_red, train_colours
from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.backends.backend import Backend
from vlm_rl.errors import LastingFault
from vlm_rl.models.policy import FastPolicy

OVERRIDES = ["algorithm=dr_grpo", f"env.rewards.colour._target_={__name__}.tied_but_in_step_two"]


def tied_but_in_step_two(reply, task):
    return even_token_for_red(reply, task) * (task.progress[0] == 1)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (None, "backend=fsdp"),
        (None, "backend.cpu_offload=true"),
        ("megatron", "backend=megatron"),
        ("bitsandbytes", "model.dtype=float16 optim.name=adamw_8bit model.quantization=nf4 model.lora.rank=64"),
    ],
)
def test_a_tied_step_runs_no_pass_and_moves_the_weights_as_a_pass_would(tiny, tmp_path, monkeypatch, extra, words):
    if extra:
        pytest.importorskip(extra, reason=f"install the {extra} extra")

    def run(name):
        steps = train_colours(tiny("qwen2_vl"), tmp_path / name, *OVERRIDES, "trainer.total_steps=3", *words.split())
        weights = load_file(tmp_path / name / "checkpoints/step_3/weights.safetensors")
        return ["policy/entropy" in step for step in steps], weights

    passes, skipped = run("skipped")
    sizes = Algorithm._sizes
    monkeypatch.setattr(Algorithm, "_sizes", lambda *given: (one._replace(has_gradient=True) for one in sizes(*given)))
    all_passes, computed = run("computed")
    assert passes == [False, True, False] and all(all_passes)
    torch.testing.assert_close(skipped, computed, atol=1e-5, rtol=0)


def test_an_engine_that_disagrees_is_found_though_every_group_ties(tiny, tmp_path, monkeypatch):
    logits = FastPolicy.logits
    monkeypatch.setattr("vlm_rl.rollout.embedded.engine.CpuDecoder", lambda policy: policy)
    monkeypatch.setattr(FastPolicy, "logits", lambda *given: 2 * logits(*given))
    monkeypatch.setattr("vlm_rl.backends.learner.PARITY_INTERVAL", 3)
    with pytest.raises(LastingFault, match="engine and trainer disagree"):
        train_colours(tiny("qwen2_vl"), tmp_path / "run", *OVERRIDES, "trainer.total_steps=6")


def test_later_mini_batches_get_the_old_logprobs_of_a_whole_scoring_pass(tiny, tmp_path, monkeypatch):
    scored, score, start = [], Backend.score, Algorithm.__init__
    monkeypatch.setattr(Backend, "score", lambda self, groups: scored.append(len(groups)) or score(self, groups))

    def run(name):
        overrides = ["algorithm=gspo", "algorithm.ppo_epochs=2", "trainer.groups_per_batch=4", *OVERRIDES[1:]]
        return train_colours(tiny("qwen2_vl"), tmp_path / name, *overrides)[1]

    def with_scoring_pass(self, *given):
        start(self, *given)
        self.needs = replace(self.needs, old_logprobs=True)

    ours = run("ours")
    monkeypatch.setattr(Algorithm, "__init__", with_scoring_pass)
    expected = run("whole")
    assert scored == [2, 4, 4] and expected["policy/approx_kl"] > 0
    assert all(ours[key] == pytest.approx(expected[key], rel=1e-3) for key in ("grad_norm", "policy/approx_kl"))
