"""The end of the warm start, and the limit on training time."""

import json
import shutil
import zlib
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import vlm_rl
from tests.helpers import colour_overrides, train_colours, without_times, write_colours
from vlm_rl.backends.backend import Backend
from vlm_rl.errors import UserError
from vlm_rl.models.trained import checkpoints_in
from vlm_rl.tracking.files import read_records
from vlm_rl.tracking.run_log import RunLog

WITH_KL = ["algorithm=grpo", "algorithm.kl_coef=0.5", "trainer.sft_steps=2", "optim.lr=1e-2"]


@pytest.fixture
def train(tiny, tmp_path):
    return lambda name, *overrides: train_colours(tiny("idefics3"), tmp_path / name, *overrides)


@pytest.fixture
def held_out(tmp_path):
    return [f"data.val={write_colours(tmp_path / 'val.parquet', height=57)}", "eval.num_episodes=-1"]


def results_of(run):
    return json.loads((run / "eval.json").read_text())


def findings(results, check):
    return [one for one in results["model"]["verdict"] if one["check"] == check]


def test_what_the_warm_start_taught_is_not_credited_to_rl(train, tmp_path, held_out, capsys):
    reward = "+env.rewards.right._target_=vlm_rl.envs.classify.rewards.Accuracy env.rewards.colour=null"
    steps = "algorithm=grpo trainer.sft_steps=30 trainer.total_steps=31 optim.lr=0 optim.sft_lr=3e-3"
    metrics = train("run", *reward.split(), *steps.split(), *held_out)
    results = results_of(tmp_path / "run")
    assert results["baseline"]["reward"] < 0.3 and results["warm_start"]["reward"] == results["model"]["reward"] == 1
    gap = results["model"]["differences"]["warm_start"]["reward"]
    assert (gap["mean"], gap["rows"]) == (0, 8)
    [gain], [rl_gain] = findings(results, "gain"), findings(results, "rl_gain")
    assert gain["level"] == "good" and "over the warm start and RL" in gain["text"]
    assert rl_gain["level"] == "warning" and "from 1.000 to 1.000" in rl_gain["text"]
    heading = next(line for line in capsys.readouterr().out.splitlines() if "untrained" in line)
    assert heading.index("untrained") < heading.index("warm start") < heading.index("after RL")
    assert metrics[29]["loss/sft"] < 0.2 * metrics[0]["loss/sft"] and "loss/sft" not in metrics[30]
    assert [step["optim/lr"] for step in metrics[29:]] == [3e-3, 0]


def test_a_run_with_no_rl_step_says_so_and_is_compared_once_it_has_one(train, tmp_path, held_out, capsys):
    train("run", *WITH_KL, *held_out)
    [finding] = findings(results_of(tmp_path / "run"), "rl_gain")
    assert finding["level"] == "info" and "no RL step" in finding["text"] and "supervised" in capsys.readouterr().out
    train("run", *WITH_KL, *held_out, "trainer.total_steps=3")
    assert "In the 1 RL step" in findings(results_of(tmp_path / "run"), "rl_gain")[0]["text"]


@pytest.mark.parametrize("model", ["model.freeze_vision=false", "model.lora.rank=2"])
def test_the_kl_reference_is_the_model_after_the_warm_start_also_after_resuming(train, tmp_path, model):
    steps = without_times(train("whole", *WITH_KL, model, "trainer.total_steps=6"))
    assert steps[2]["loss/kl"] < 1e-8 and steps[5]["loss/kl"] > 1e-4
    pruning = [*WITH_KL, model, "trainer.checkpoint_interval=1", "trainer.keep_checkpoints=1"]
    for total in (1, 2, 4):
        train("run", *pruning, f"trainer.total_steps={total}")
    assert 1 not in checkpoints_in(tmp_path / "run")

    alone = shutil.copytree(tmp_path / "run/checkpoints/step_4", tmp_path / "copies/of/step_4")
    assert without_times(train("branch", *pruning, f"resume={alone}", "trainer.total_steps=6")) == steps[4:]
    assert without_times(train("run", *pruning, "trainer.total_steps=6")) == steps
    shutil.rmtree(alone / "reference")
    with pytest.raises(UserError, match="its KL reference is the model after the warm start"):
        train("other", *pruning, f"resume={alone}", "trainer.total_steps=6")


@pytest.mark.parametrize("stop", [1, 3])
def test_a_run_of_checkpoint_format_3_keeps_its_first_model_as_the_reference(train, tiny, tmp_path, stop):
    expected = train("whole", *WITH_KL, f"+algorithm.views.reference.model={tiny('idefics3')}", "trainer.total_steps=4")
    train("run", *WITH_KL, f"+algorithm.views.reference.model={tiny('idefics3')}", f"trainer.total_steps={stop}")
    path = tmp_path / f"run/checkpoints/step_{stop}/state.json"
    state = json.loads(path.read_text()) | {"format_version": 3}
    checksums, _ = state.pop("checksums"), state.pop("warm_start")
    checksums["state.json"] = zlib.crc32(json.dumps(state).encode())
    path.write_text(json.dumps(state | {"checksums": checksums}))
    steps = train("run", *WITH_KL, "trainer.total_steps=4")
    assert 1e-3 < steps[3]["loss/kl"] == pytest.approx(expected[3]["loss/kl"], rel=1e-4)


def test_a_changed_reward_evaluates_the_warm_start_again(train, tmp_path, held_out):
    train("run", *WITH_KL, *held_out, "trainer.total_steps=3")
    before = results_of(tmp_path / "run")["warm_start"]["reward"]
    overrides = colour_overrides(tmp_path / "run/warm_start_weights", tmp_path / "eval", *held_out)
    assert vlm_rl.evaluate(overrides)["model"]["reward"] == before
    train("run", *WITH_KL, *held_out, "trainer.total_steps=4", "+env.rewards.colour.weight=3")
    assert 0 < results_of(tmp_path / "run")["warm_start"]["reward"] == 3 * before


def test_a_resumed_run_reads_and_writes_only_the_checkpoints_that_it_needs(train, monkeypatch):
    train("run", *WITH_KL, "trainer.total_steps=3")
    loaded, load = [], Backend.load
    monkeypatch.setattr(Backend, "load", lambda self, folder, **_: loaded.append(folder.name) or load(self, folder))
    monkeypatch.setattr(RunLog, "checkpoint_saved", saved := Mock())
    train("run", *WITH_KL, "algorithm.kl_coef=0", "trainer.total_steps=4", "trainer.checkpoint_interval=4")
    assert loaded == ["step_3"] and saved.call_count == 1


def test_a_supervised_rate_needs_supervised_steps(train):
    with pytest.raises(UserError, match=r"optim\.sft_lr would be ignored"):
        train("run", "optim.sft_lr=1e-4")


def test_the_time_limit_ends_a_run_as_its_last_step_would_and_counts_across_jobs(train, tmp_path, held_out, caplog):
    run, limited = tmp_path / "run", [*held_out, "trainer.total_steps=3"]
    assert len(train("run", *limited, "trainer.max_minutes=1e-9")) == 1
    assert "shuffled_images" in results_of(run)["model"] and list(checkpoints_in(run)) == [1]
    assert read_records(run / "evaluations.jsonl")[-1]["step"] == 1
    assert len(train("run", *limited, "trainer.max_minutes=1e-9")) == 1 and "raise trainer.max_minutes" in caplog.text

    assert len(train("run", *limited, "trainer.max_minutes=60")) == 3
    train("whole", "trainer.total_steps=3")
    ours, theirs = (load_file(one / "checkpoints/step_3/weights.safetensors") for one in (run, tmp_path / "whole"))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
