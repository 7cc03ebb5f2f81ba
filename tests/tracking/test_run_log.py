import json
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.tracking.made_up import episode, group, picture, rollouts
from vlm_rl.errors import UserError
from vlm_rl.evaluation import Evaluation
from vlm_rl.evaluation.storage import record_evaluation
from vlm_rl.tracking import RunLog, check_run_format, write_provenance
from vlm_rl.tracking.episodes import SCHEMA
from vlm_rl.types import Prompt, Reply, Turn

DOCS = (Path(__file__).parents[2] / "docs" / "outputs.md").read_text()


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def metrics_in(folder):
    return [strict_json(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curve(folder, tag):
    board = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in board.Scalars(tag)]


def log_one_step(folder, *groups, metrics=None, **options):
    with RunLog(folder, 1, 0, **options) as log:
        log.log_step(1, rollouts(groups), metrics or {})
        log.finish()
    return metrics_in(folder)[0]


def train(log, steps):
    for step in steps:
        log.log_step(step, rollouts([group(episode(step), episode(step + 1), index=step)]), {"loss/total": 1 / step})
        if step % 2 == 0:
            log.log_eval(step, "model", {"reward": float(step)})


def test_a_step_averages_rewards_parts_and_numeric_info(tmp_path):
    hit = episode(1.0, info={"reward/place": 1.0, "accuracy": np.True_, "km": 10, "_lat": 45.0, "guess": "Lyon"})
    miss = episode(0.0, info={"reward/place": 0.5, "accuracy": False, "km": None}, stop_reason="length")
    failed = episode(None, info={"accuracy": True, "error": "no judge"}, stop_reason="error")
    logged = log_one_step(tmp_path, group(hit, miss, failed, episode(math.nan), stage=2), metrics={"grad_norm": 3.0})
    del logged["time/unix"]
    assert logged == {
        **{"step": 1, "grad_norm": 3.0, "curriculum/stage": 2, "episodes/count": 4, "episodes/scripted": 0},
        "episodes/tokens": 8,
        **{"reward/mean": 0.5, "reward/std": 0.5, "reward/min": 0, "reward/max": 1, "reward/failed": 2},
        **{"reward/place": 0.75, "env/accuracy": 0.5, "env/km": 10},
        **{"reply/tokens_mean": 2, "reply/tokens_max": 2, "reply/truncated": 0.25, "reply/turns": 1},
        "episodes/thumbnails": 1,
    }


def test_non_finite_metrics_are_null(tmp_path):
    logged = log_one_step(tmp_path, group(episode(None)), metrics={"loss/total": math.nan, "grad_norm": math.inf})
    assert (logged["loss/total"], logged["grad_norm"], logged["reward/mean"]) == (None, None, None)
    assert strict_json((tmp_path / "summary.json").read_text())["final_reward"] is None


def test_mixed_envs_get_their_own_metrics(tmp_path):
    vqa, geo3k = group(episode(1.0), env="vqa"), group(episode(0.0), env="geo3k")
    logged = log_one_step(tmp_path, vqa, geo3k)
    assert (logged["reward/mean"], logged["by_env/vqa/reward/mean"], logged["by_env/geo3k/reward/mean"]) == (0.5, 1, 0)
    assert log_one_step(tmp_path, vqa, mixed_envs=True)["by_env/vqa/reward/mean"] == 1


def test_episodes_read_back_in_order_with_one_schema(tmp_path):
    with RunLog(tmp_path, 12, 0) as log:
        log.log_step(1, rollouts([]), {})
        for step in range(2, 13):
            odd = episode(None, info={f"key{step}": [step]}) if step % 2 else episode(1.0)
            groups = rollouts([group(odd, odd, index=5), group(odd, index=5, category=step)])
            advantage = None if step % 2 else 0.5
            log.log_step(step, groups.with_advantages(lambda own, one=advantage: [[one]] * len(own.episodes)), {})
    (tmp_path / "episodes" / ".step_00000013.parquet.partial").write_bytes(b"torn")
    table = pd.read_parquet(tmp_path / "episodes")
    expected = [(step, slot, sample) for step in range(2, 13) for slot, sample in [(0, 0), (0, 1), (1, 0)]]
    assert list(zip(table.step, table.slot, table["sample"], strict=True)) == expected
    first = ds.dataset(tmp_path / "episodes").to_table().to_pylist()[2]
    assert (first["index"], first["category"], first["reply"], first["advantage"]) == (5, "2", "Lyon", 0.5)
    assert (first["prompt_token_ids"], first["reply_token_ids"]) == ([1, 2, 3], [7, 8])
    assert first["logprobs"] == [-0.5, -0.25]


def test_a_multi_turn_episode_keeps_its_turns_and_crops(tmp_path):
    zoomed = episode(0.25, "zoom", info={"reward/format": 1.0})
    crop = Prompt((4, 5), (picture("blue"),))
    zoomed.turns.append(Turn(crop, Reply("half \ud83d", (9,)), (-1.0,), 0.5, {"reward/format": 1.0}, "Your crop:"))
    log_one_step(tmp_path, group(zoomed))
    [row] = ds.dataset(tmp_path / "episodes").to_table().to_pylist()
    assert (row["turn_replies"], row["turn_observations"]) == (["zoom", "half ?"], ["", "Your crop:"])
    assert (row["turn_lengths"], row["turn_rewards"], row["reward"]) == ([2, 1], [0.25, 0.5], 0.75)
    assert json.loads(row["reward_parts"]) == {"format": 2.0}
    with Image.open(tmp_path / "thumbnails" / f"{row['turn_image_digests'][1][0]}.jpg") as thumbnail:
        assert thumbnail.size == (256, 128) and thumbnail.getpixel((0, 0))[2] > 250


def test_demonstrations_are_not_the_models_reward(tmp_path):
    with RunLog(tmp_path, 2, 0) as log:
        log.log_step(1, rollouts([group(episode(1.0, scripted=True, info={"accuracy": 1}))]), {"loss/total": 2.0})
        log.log_step(2, rollouts([group(episode(0.25))]), {"loss/total": 1.0})
        summary = log.finish()
    assert (summary["final_reward"], summary["total_episodes"]) == (0.25, 2)
    assert curve(tmp_path, "reward/mean") == [(2, 0.25)]
    assert "env/accuracy" not in metrics_in(tmp_path)[0]
    assert pd.read_parquet(summary["metrics_dataset"])["reward/std"].isna().tolist() == [True, False]


def test_final_reward_is_the_last_hundred_scored_episodes_across_a_resume(tmp_path):
    with RunLog(tmp_path, 2, 0) as log:
        log.log_step(1, rollouts([group(*[episode(float(n)) for n in range(80)])]), {})
    with RunLog(tmp_path, 2, 1) as log:
        log.log_step(2, rollouts([group(*[episode(float(n)) for n in range(80, 130)], episode(None))]), {})
        summary = log.finish()
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["final_reward"], summary["total_steps"], summary["total_episodes"]) == (79.5, 2, 131)
    assert summary["evaluation"] is None


@pytest.mark.parametrize("checkpoint", [2, 3, 6])
def test_a_resumed_run_leaves_what_an_unbroken_one_does(tmp_path, checkpoint):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for folder in (whole, broken):
        with RunLog(folder, 6, 0) as log:
            log.log_eval(0, "baseline", {"reward": 0.5})
            train(log, range(1, 7))
            log.finish()
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "reward/me')
    with RunLog(broken, 6, checkpoint) as log:
        assert log.evaluation_of("baseline") == {"reward": 0.5} and not (broken / "summary.json").exists()
        assert pd.read_parquet(broken / "episodes").step.max() == checkpoint
        assert json.loads((broken / "eval.json").read_text())["model"]["reward"] == checkpoint // 2 * 2
        train(log, range(checkpoint + 1, 7))
        log.log_eval(6, "model", {"reward": 6.0})
        log.finish()
    assert [record["step"] for record in metrics_in(broken)] == [1, 2, 3, 4, 5, 6]
    assert curve(broken, "reward/mean") == [(step, step + 0.5) for step in range(1, 7)]
    assert curve(broken, "eval/reward") == [(0, 0.5), (2, 2), (4, 4), (6, 6)]
    assert len((broken / "evaluations.jsonl").read_text().splitlines()) == 4
    assert (broken / "eval.json").read_text() == (whole / "eval.json").read_text()
    assert ds.dataset(broken / "episodes").to_table() == ds.dataset(whole / "episodes").to_table()


def test_without_a_checkpoint_an_old_baseline_is_not_trusted(tmp_path):
    with RunLog(tmp_path, 2, 0) as log:
        record_evaluation(log, 0, "baseline", Evaluation({"reward": 0.5}))
    with RunLog(tmp_path, 2, 0) as log:
        assert log.evaluation_of("baseline") is None and not list((tmp_path / "evaluations").iterdir())


def test_the_run_ends_with_a_before_and_after_table(tmp_path, capsys):
    with RunLog(tmp_path, 1, 0) as log:
        log.log_eval(0, "baseline", {"reward": 0.2, "episodes": 24})
        train(log, [1])
        log.log_eval(1, "model", {"reward": 0.8, "episodes": 24, "shuffled_images": {"reward": 0.1}})
        log.finish()
    printed = capsys.readouterr()
    assert [re.split(r"\s\s+", line.strip()) for line in printed.out.splitlines()[:3]] == [
        ["before", "after", "after, images shuffled"],
        ["reward", "0.200", "0.800", "0.100"],
        ["episodes", "24", "24", "-"],
    ]
    assert "step 1/1  reward 1.500  00:00 left\n" in printed.err and "\r" not in printed.err


def test_a_newer_folder_is_refused_untouched(tmp_path):
    write_provenance(tmp_path, {"revision": "abc"}, {"fingerprint": "123"})
    log_one_step(tmp_path, group(episode(1.0)))
    provenance = json.loads((tmp_path / "provenance.json").read_text())
    assert (provenance["model"], provenance["packages"]["numpy"]) == ({"revision": "abc"}, np.__version__)
    (tmp_path / "provenance.json").write_text(json.dumps(provenance | {"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*upgrade"):
        RunLog(tmp_path, 1, 0)
    assert len(metrics_in(tmp_path)) == 1
    (tmp_path / "provenance.json").write_text("{")
    with pytest.raises(UserError, match="damaged"):
        check_run_format(tmp_path)


def test_the_docs_name_every_metric_and_column(tmp_path):
    keys = [*log_one_step(tmp_path, group(episode(1.0))), *SCHEMA.names]
    assert [key for key in keys if f"`{key}`" not in DOCS] == []


def test_the_docs_example_finds_the_best_reply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_one_step(Path("my_run"), group(episode(0.0, "Paris"), episode(1.0, "Lyon")), group(episode(None)))
    scope = {}
    exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL).group(1), scope)
    assert scope["best"].reply.tolist() == ["Lyon"]
