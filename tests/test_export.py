import json

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.helpers import ask, colour_overrides, group_of, load_policy, noise, train_colours
from tests.reference import Reference
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.eval import evaluate
from vlm_rl.export import export
from vlm_rl.job import build
from vlm_rl.job.tasks import Tasks
from vlm_rl.models.policy import Bundle
from vlm_rl.tracking import RunLog

ROW, REPLY = ask(noise(200, 150), "Which?"), [70, 71, 72]
LORA = ["model.lora.rank=2", "optim.lr=0.03", "model.max_pixels=12544"]


def logprobs(policy):
    group = group_of(policy.family, ROW, [REPLY])
    with torch.no_grad():
        return policy([Bundle(group.prompt, group.episodes)], 1.0).logprobs


def trained_logprobs(model, run, *overrides):
    """Train, and ask the trainer's own policy: no stored weights are involved."""
    settings = compose(colour_overrides(model, run, "algorithm=grpo", *overrides))
    tasks = Tasks(settings)
    trainer = build.build_trainer(settings, tasks, tasks.open("train"), None, build.open_model(settings.model))
    before = logprobs(trainer.backend.policy)
    run.mkdir()
    with RunLog(run, 2, 0) as log:
        trainer.run(log)
    after = logprobs(trainer.backend.policy)
    assert (after - before).abs().max() > 0.01
    return after


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen2_vl", LORA),
        ("qwen2_5_vl", [*LORA, "model.freeze_vision=false", "model.lora.vision=true"]),
        ("qwen3_vl", [*LORA, "model.train_projector=true"]),
        ("qwen3_vl_moe", []),
        ("idefics3", LORA),
        ("smolvlm", ["model.freeze_vision=false"]),
        ("qwen3_5", LORA),
        ("qwen3_5_moe", ["model.freeze_vision=false"]),
        ("internvl", [*LORA[:2], "model.max_pixels=2048", "model.train_projector=true"]),
        ("gemma3", [*LORA[:2], "model.freeze_vision=false"]),
        ("llava", LORA[:2]),
    ],
)
def test_plain_transformers_loads_the_trained_model(tiny, tmp_path, name, overrides):
    expected = trained_logprobs(tiny(name), tmp_path / "run", *overrides)
    export(tmp_path / "run", tmp_path / "out")
    torch.testing.assert_close(Reference(tmp_path / "out").scores(ROW, REPLY)[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs(load_policy(tmp_path / "run/checkpoints/step_2")), expected, atol=1e-4, rtol=0)


def test_the_adapter_alone_loads_in_peft(tiny, tmp_path):
    from peft import PeftModel

    expected = trained_logprobs(tiny("idefics3"), tmp_path / "run", *LORA)
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    assert not (tmp_path / "out/model.safetensors").exists()
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tiny("idefics3")), tmp_path / "out")
    (tmp_path / "out/config.json").write_text(json.dumps({"model_type": "idefics3"}))  # for the reference's processor
    torch.testing.assert_close(Reference(tmp_path / "out", model).scores(ROW, REPLY)[0], expected, atol=1e-4, rtol=0)


def test_a_run_begun_from_a_checkpoint_does_not_need_it_later(tiny, tmp_path):
    trained_logprobs(tiny("qwen3_vl"), tmp_path / "first", *LORA, "model.train_projector=true")
    expected = trained_logprobs(tmp_path / "first", tmp_path / "second", *LORA)
    (tmp_path / "first").rename(tmp_path / "gone")
    export(tmp_path / "second", tmp_path / "out")
    torch.testing.assert_close(Reference(tmp_path / "out").scores(ROW, REPLY)[0], expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="which an adapter would lose"):
        export(tmp_path / "second", tmp_path / "adapter", adapter=True)
    with pytest.raises(UserError, match="is not empty"):
        export(tmp_path / "second", tmp_path / "out")
    with pytest.raises(UserError, match="holds no checkpoint"):
        export(tmp_path / "out", tmp_path / "other")


def test_eval_of_a_checkpoint_repeats_the_runs_own_results(tiny, tmp_path):
    train_colours(tiny("qwen2_vl"), tmp_path / "run", *LORA, "eval.num_episodes=-1")
    evaluate(compose(colour_overrides(tmp_path / "run", tmp_path / "eval", *LORA, "eval.num_episodes=-1")))
    in_run, apart = (json.loads((tmp_path / name / "eval.json").read_text()) for name in ("run", "eval"))
    assert apart == in_run
    with pytest.raises(UserError, match="holds an evaluation"):
        train_colours(tiny("qwen2_vl"), tmp_path / "eval")
