"""Whole runs on tiny models."""

import json
import shutil
import signal
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import read_metrics, train_colours, without_times
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.errors import Interrupted, UserError
from vlm_rl.rollout.embedded import sampling as embedded
from vlm_rl.rollout.groups import Rollout
from vlm_rl.tracking.files import read_records


def weights(folder, step):
    return load_file(folder / f"checkpoints/step_{step}/weights.safetensors")


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_reward_rises_and_the_gain_needs_the_image(tiny, tmp_path, device, algorithm):
    run = tmp_path / "run"
    metrics = train_colours(
        tiny("qwen3_vl"),
        run,
        f"algorithm={algorithm}",
        f"model.device={device}",
        "algorithm.group_size=16",
        "algorithm.ppo_epochs=2",
        "trainer.total_steps=20",
        "trainer.groups_per_batch=4",
        "sampling.max_new_tokens=1",
        "eval.num_episodes=-1",
    )
    rewards = [step["reward/mean"] for step in metrics]
    assert fmean(rewards[:2]) < 0.65 and fmean(rewards[-3:]) > 0.9
    trained = json.loads((run / "eval.json").read_text())["model"]
    assert trained["reward"] == 1 and trained["shuffled_images"]["reward"] <= 0.75


@pytest.mark.parametrize("algorithm", ["dapo", "dr_grpo", "gspo", "rloo", "cispo", "sapo", "maxrl"])
def test_every_variant_updates_the_model(tiny, tmp_path, algorithm):
    metrics = train_colours(
        tiny("qwen2_vl"), tmp_path / "run", f"algorithm={algorithm}", "trainer.checkpoint_interval=1"
    )
    assert all(step["grad_norm"] > 0 and step["parity/logprob_max_abs"] < 1e-4 for step in metrics)
    first, second = weights(tmp_path / "run", 1), weights(tmp_path / "run", 2)
    assert not any(torch.equal(first[name], second[name]) for name in first if "q_proj.weight" in name)


def test_sft_teaches_the_true_answers(tiny, tmp_path):
    run = tmp_path / "run"
    overrides = ["algorithm=sft", "trainer.total_steps=30", "optim.lr=3e-3", "eval.num_episodes=-1"]
    metrics = train_colours(tiny("idefics3"), run, *overrides)
    assert metrics[-1]["loss/total"] < 0.2 * metrics[0]["loss/total"]
    [answers] = (run / "evaluations").glob("*30*model.parquet")
    assert pq.read_table(answers)["reply"].to_pylist() == ["a", "b"] * 4


def test_a_run_leaves_its_whole_folder(tiny, tmp_path):
    run = tmp_path / "run"
    metrics = train_colours(
        tiny("idefics3"), run, "eval.num_episodes=2", "trainer.groups_per_batch=4", "algorithm.group_size=3"
    )
    names = "config.yaml provenance.json metrics.jsonl metrics.parquet tensorboard episodes summary.json eval.json"
    assert {path.name for path in run.iterdir()} >= set(names.split())
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["best", "step_2"]
    keys = "step reward/mean loss/total grad_norm time/step parity/logprob_max_abs curriculum/stage"
    assert all(step.keys() >= set(keys.split()) for step in metrics)
    assert json.loads((run / "eval.json").read_text()).keys() == {"model", "baseline"}
    assert json.loads((run / "summary.json").read_text())["total_episodes"] == 24


def test_four_images_with_one_prompt_are_four_groups(tiny, tmp_path):
    run = tmp_path / "run"
    train_colours(tiny("qwen3_vl"), run, "algorithm=grpo", "trainer.groups_per_batch=4", "trainer.total_steps=1")
    episodes = pq.read_table(run / "episodes").to_pylist()
    assert len({tuple(episode["prompt_token_ids"]) for episode in episodes}) == 1
    rows = {episode["index"] for episode in episodes}
    assert len(rows) == 4
    for row in rows:
        group = [episode for episode in episodes if episode["index"] == row]
        rewards = torch.tensor([episode["reward"] for episode in group])
        assert [episode["sample"] for episode in group] == list(range(5))
        expected = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        assert [episode["advantage"] for episode in group] == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_first_update_is_on_policy_despite_dropout_and_other_pack_sizes(tiny, tmp_path, monkeypatch):
    score = FsdpBackend.score

    def score_in_small_packs(self, *arguments, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(self._settings.backend, "max_tokens_per_pack", 1)
            return score(self, *arguments, **keywords)

    monkeypatch.setattr(FsdpBackend, "score", score_in_small_packs)
    overrides = ["algorithm.ppo_epochs=1", "algorithm.clip_epsilon=0.001", "backend.gradient_checkpointing=true"]
    for step in train_colours(tiny("qwen3_vl", attention_dropout=0.5), tmp_path / "run", *overrides):
        assert step["policy/clip_fraction"] == 0 and step["parity/logprob_max_abs"] < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        ["algorithm.kl_coef=0.1", "curriculum=adaptive", "optim.warmup_steps=3"],
        ["algorithm=grpo", "model.lora.rank=2", "model.freeze_vision=false", "model.dtype=bfloat16"],
    ],
    ids=["ppo", "grpo_lora_bf16"],
)
def test_a_resumed_run_equals_an_unbroken_one(tiny, tmp_path, options):
    def run(name, steps):
        # Four groups of eight rows: step 2 ends an epoch.
        return train_colours(
            tiny("qwen2_vl"), tmp_path / name, *options, "trainer.groups_per_batch=4", f"trainer.total_steps={steps}"
        )

    unbroken = run("unbroken", 4)
    for stop in (2, 3):
        run(name := f"resumed_at_{stop}", stop)
        assert without_times(run(name, 4)) == without_times(unbroken)
        torch.testing.assert_close(weights(tmp_path / name, 4), weights(tmp_path / "unbroken", 4), atol=0, rtol=0)


def test_a_run_is_never_overwritten_or_resumed_as_another(tiny, tmp_path):
    run = tmp_path / "run"
    before = train_colours(tiny("qwen2_vl"), run, "trainer.checkpoint_interval=1")
    for override, message in [
        ("resume=never", "already holds a run"),
        (f"resume={run}/checkpoints/step_1", "would overwrite"),
        ("resume=nowhere", "is not a complete checkpoint"),
        ("algorithm=grpo", "algorithm.name was ppo and is now grpo"),
        ("trainer.total_steps=1", "past trainer.total_steps"),
    ]:
        with pytest.raises(UserError, match=message):
            train_colours(tiny("qwen2_vl"), run, override)
    config = (run / "config.yaml").read_text()
    assert train_colours(tiny("qwen2_vl"), run, "optim.lr=0.5") == before
    assert (run / "config.yaml").read_text() == config

    branch = [tmp_path / "branch", f"resume={run}/checkpoints/step_1", "eval.num_episodes=2"]
    assert without_times(train_colours(tiny("qwen2_vl"), *branch)) == without_times(before[1:])
    assert [step["step"] for step in train_colours(tiny("qwen2_vl"), *branch, "trainer.total_steps=3")] == [2, 3]
    assert json.loads((tmp_path / "branch/eval.json").read_text()).keys() == {"baseline", "model"}
    assert (tmp_path / "branch/config_until_step_2.yaml").exists()

    shutil.copytree(run, tmp_path / "newer")
    state = tmp_path / "newer/checkpoints/step_2/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade vlm_rl"):
        train_colours(tiny("qwen2_vl"), tmp_path / "newer")


def test_a_lasting_gap_between_sampler_and_trainer_stops_the_run(tiny, tmp_path, monkeypatch):
    choose = embedded.choose_tokens
    monkeypatch.setattr(embedded, "choose_tokens", lambda logits, *rest: choose(logits * 1.1, *rest))
    with pytest.raises(UserError, match="engine and trainer disagree"):
        train_colours(tiny("qwen2_vl"), tmp_path / "run", "trainer.total_steps=9")
    assert len(read_metrics(tmp_path / "run")) == 3 and (tmp_path / "run/checkpoints/step_3").is_dir()


def test_sigterm_during_an_evaluation_saves_without_waiting_for_its_end(tiny, tmp_path, monkeypatch):
    run, play, batches = tmp_path / "run", Rollout.run, []

    def play_and_signal(self, tasks, *arguments):
        if tasks[0].evaluation and read_metrics(run):
            batches.append(len(tasks))
            signal.raise_signal(signal.SIGTERM)
        return play(self, tasks, *arguments)

    options = ["eval.num_episodes=4", "trainer.eval_interval=1"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 1 is saved"):
        patch.setattr("vlm_rl.evaluation.evaluator.CHUNK_ROWS", 2)
        patch.setattr(Rollout, "run", play_and_signal)
        train_colours(tiny("qwen2_vl"), run, *options)
    assert batches == [2] and (run / "checkpoints/step_1").is_dir()
    train_colours(tiny("qwen2_vl"), run, *options)
    assert [entry["step"] for entry in read_records(run / "evaluations.jsonl")] == [0, 1, 2]


def test_the_critic_warms_up_alone_at_its_own_rate(tiny, tmp_path):
    run = tmp_path / "run"
    overrides = [
        "algorithm.critic_warmup_steps=2",
        "algorithm.ppo_epochs=1",
        "optim.critic_lr=0.01",
        "optim.weight_decay=0.1",
    ]
    train_colours(tiny("qwen2_vl"), run, *overrides, "trainer.total_steps=3", "trainer.checkpoint_interval=1")
    first, second, third = (weights(run, step) for step in (1, 2, 3))
    assert float(first["value_head.bias"]) == pytest.approx(0.01, rel=1e-3)  # Adam's first step is its rate
    assert {name for name in first if not torch.equal(first[name], second[name])} == {
        "value_head.weight",
        "value_head.bias",
    }
    assert not torch.equal(
        second["model.model.language_model.norm.weight"], third["model.model.language_model.norm.weight"]
    )


def test_ppo_takes_groups_of_one_and_a_plain_model(tiny, tmp_path):
    metrics = train_colours(tiny("llava"), tmp_path / "run", "algorithm.group_size=1", "algorithm.kl_coef=0.1")
    assert all(step["parity/logprob_max_abs"] < 1e-4 and step["episodes/count"] == 2 for step in metrics)
    assert metrics[0]["advantage/kl"] == pytest.approx(0, abs=1e-6) and abs(metrics[1]["advantage/kl"]) > 1e-4
