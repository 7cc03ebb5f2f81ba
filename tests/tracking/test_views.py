import json
import os
import struct
from itertools import count
from pathlib import Path

import pyarrow.dataset as ds
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.tracking.made_up import episode, group, rollouts
from vlm_rl.settings import Settings, TrackingSettings, TrainerSettings
from vlm_rl.tracking import RunLog, run_log
from vlm_rl.tracking.files import read_records


def run(folder, total, finished=0, until=None, **options):
    """As the trainer does it, with a checkpoint and an evaluation every second step."""
    with RunLog(folder, total, finished, **options) as log:
        if log.evaluation_of("baseline") is None:
            log.log_eval(0, "baseline", {"reward": 0.0})
        for step in range(finished, (until or total) + 1):
            if step > finished:
                colours = [f"#{step:03x}{slot:03x}" for slot in range(2)]
                log.log_step(
                    step, rollouts([group(episode(step, "![x](y)"), episode(0), colour=c) for c in colours]), {}
                )
            if step > finished and step % 2 == 0:
                log.flush()
                log.checkpoint_saved()
            if step and step % 2 == 0:
                log.log_eval(step, "model", {"reward": float(step)})
        if not until:
            log.finish()


def board_of(folder):
    return EventAccumulator(str(folder / "tensorboard"), {"images": 0}, purge_orphaned_data=False).Reload()


def test_tensorboard_has_the_hyperparameters_and_samples_once_after_a_resume(tmp_path):
    run(tmp_path, 4, until=3, settings=Settings())
    run(tmp_path, 4, 2, settings=Settings(seed=7))
    board = board_of(tmp_path)
    [content] = board.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["seed"].number_value, hparams["algorithm.name"].string_value) == (7, "ppo")
    assert [(image.step, image.width) for image in board.Images("samples/1/image_0")] == [(n, 256) for n in range(1, 5)]
    assert b"\n    4.0  '![x](y)'\n" in board.Tensors("samples/0")[-1].tensor_proto.string_val[0]


def test_thumbnails_are_of_whole_steps_spread_over_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "THUMBNAIL_STEPS", 3)
    refreshed = []
    run(tmp_path, 11, on_checkpoint=lambda: refreshed.append((tmp_path / "summary.json").exists()))
    steps = [record["step"] for record in read_records(tmp_path / "metrics.jsonl") if record["episodes/thumbnails"]]
    rows = ds.dataset(tmp_path / "episodes").to_table().to_pylist()
    kept = {path.stem for path in (tmp_path / "thumbnails").iterdir()}
    assert steps == [1, 4, 8, 11] and kept == {row["image_digests"][0] for row in rows if row["step"] in steps}
    assert refreshed == [False] * 5 + [True]


def test_a_run_that_a_time_limit_ends_early_has_thumbnails_of_many_steps(tmp_path):
    settings = Settings(trainer=TrainerSettings(max_minutes=1))
    with RunLog(tmp_path, 100_000, 0, settings=settings) as log:
        steps = list(filter(log.episode_log.has_thumbnails, range(1, 1001)))
    assert steps[:10] == list(range(1, 11)) and steps[-1] > 800 and len(steps) < 60


def test_logging_reads_nothing_of_the_past(tmp_path, monkeypatch):
    with RunLog(tmp_path, 1000, 0) as log:
        monkeypatch.setattr(run_log, "read_records", lambda path: pytest.fail(f"{path} grows with the run"))
        log.log_eval(0, "baseline", {"reward": 0.0})
        for step in (1, 2):
            log.log_step(step, rollouts([group(episode(1.0))]), {})
            log.flush()
            log.log_eval(step, "model", {"reward": 1.0})
    assert json.loads((tmp_path / "eval.json").read_text())["model"]["reward"] == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_before_any_rename_or_append_leaves_no_gap_and_no_duplicate(tmp_path):
    def die_at(moment):
        calls = count()

        def dying(function):
            return lambda *arguments: os.kill(os.getpid(), 9) if next(calls) == moment else function(*arguments)

        Path.replace, run_log.append_record = dying(Path.replace), dying(run_log.append_record)

    for moment in count():
        folder, saved = tmp_path / str(moment), tmp_path / f"checkpoint_{moment}"
        if not (child := os.fork()):
            try:
                die_at(moment)
                run(folder, 3, on_checkpoint=saved.touch)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        run(folder, 3, 2 * saved.exists())
        board = board_of(folder)
        assert [record["step"] for record in read_records(folder / "metrics.jsonl")] == [1, 2, 3]
        assert ds.dataset(folder / "episodes").to_table()["step"].to_pylist() == sorted([1, 2, 3] * 4)
        assert [event.step for event in board.Scalars("reward/mean")] == [1, 2, 3]
        assert [event.step for event in board.Scalars("eval/reward")] == [0, 2]
        assert [entry["step"] for entry in read_records(folder / "evaluations.jsonl")] == [0, 2]
        if not killed:
            break
    assert moment > 20


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) < 7:
            place += room
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_offline_holds_each_step_once_after_a_resume(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb", reason="install the wandb extra")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    settings = Settings(tracking=TrackingSettings(wandb_project="trial", wandb_mode="offline"))
    try:
        run(tmp_path, 4, until=3, settings=settings)
        [first] = tmp_path.glob("wandb/offline-run-*/*.wandb")
        run(tmp_path, 4, 2, settings=settings)
    finally:
        wandb.teardown()
    [path] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    logged = [(row["_step"], row.get("reward/mean"), row.get("eval/reward")) for row in history]
    assert logged == [(0, None, 0), (1, 0.5, None), (2, 1, 2), (3, 1.5, None), (4, 2, 4)]
    started = next(record.run for record in records if record.HasField("run"))
    assert path.name == first.name and started.project == "trial"
    assert "optim" in {item.key for item in started.config.update} and history[-1]["samples.count"] == 2
