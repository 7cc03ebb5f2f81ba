"""A training run's logs. The JSON Lines files are the record, and the other views are made from them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from vlm_rl.settings import Settings
from vlm_rl.tracking.board import Board
from vlm_rl.tracking.console import Progress, notify, results_table, run_headings
from vlm_rl.tracking.episode_log import EpisodeLog
from vlm_rl.tracking.episodes import read_step, step_file, step_files
from vlm_rl.tracking.files import Record, append_record, plain, read_records, write_json, write_records
from vlm_rl.tracking.history import RESCORED, comparable, score_of, scoring_id, training_seconds
from vlm_rl.tracking.metrics import step_metrics
from vlm_rl.tracking.symptoms import Symptoms
from vlm_rl.tracking.views import View, samples_of
from vlm_rl.tracking.wandb_run import WandbRun
from vlm_rl.types import GroupSummary, Rollouts
from vlm_rl.utils.collectives import broadcast, rank, shared_errors
from vlm_rl.utils.disk import replacing, sync
from vlm_rl.utils.secrets import without_secrets
from vlm_rl.utils.timing import lap

THUMBNAIL_STEPS = 40
FINAL_EPISODES = 100
REPORT_SHARE = 0.02  # of the time, at most, for keeping the report current between checkpoints


class Log:
    """What the loop reports to. This one keeps nothing, and serves the ranks after the first."""

    folder: Path | None = None
    episode_log: EpisodeLog | None = None  # if the first rank's log has one, the other ranks write to it too
    training_seconds = 0.0

    def evaluation_of(self, name: str) -> Record | None:
        """The latest results under that name, if there are any that compare with today's."""
        return None

    def log_step(self, step: int, groups: Rollouts, metrics: Mapping[str, float]) -> None: ...

    def log_eval(self, step: int, name: str, results: Record) -> None: ...

    def flush(self) -> None: ...

    def checkpoint_saved(self) -> None: ...


def log_step(log: Log, step: int, groups: Rollouts, metrics: Mapping[str, float]) -> None:
    """Every rank calls it. The first records the step, with its times, once the others have written their episodes."""
    metrics = {**metrics, **lap()}
    episode_log = broadcast(getattr(log, "episode_log", None))
    with shared_errors():
        if episode_log and rank():
            episode_log.write(step, groups)
    with shared_errors():
        log.log_step(step, groups, metrics)


class RunLog(Log):
    """Log a step before saving its checkpoint: opening the log drops everything after `finished_steps`.

    `mixed_envs` keeps the per-env metrics coming in steps that happen to sample from one env alone.
    `on_checkpoint` is called after each checkpoint and at the end, and may return the report's path. `on_progress` is
    called at the start, and after a step or an evaluation when that costs little.
    """

    folder: Path
    episode_log: EpisodeLog

    def __init__(
        self,
        folder: Path,
        total_steps: int,
        finished_steps: int,
        mixed_envs: bool = False,
        settings: Settings | None = None,
        on_checkpoint: Callable[[], object] = lambda: None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._scoring = scoring_id(folder)
        self.folder = folder.absolute()
        minutes = settings.trainer.max_minutes if settings else None
        self._max_seconds = 60 * (minutes or math.inf)
        self.episode_log = EpisodeLog(self.folder, total_steps, math.ceil(total_steps / THUMBNAIL_STEPS), bool(minutes))
        self._step, self._mixed_envs = finished_steps, mixed_envs
        self._config = without_secrets(plain(asdict(settings))) if settings else {}
        self._on_checkpoint, self._on_progress, self._report_due = on_checkpoint, on_progress, 0.0
        self._metrics_path = self.folder / "metrics.jsonl"
        self._history_path = self.folder / "evaluations.jsonl"
        self._events_path = self.folder / "events.jsonl"
        self._rewind(finished_steps)
        self.training_seconds = training_seconds(self.folder, finished_steps)
        events = read_records(self._events_path)
        self._stage = next((event["stage"] for event in reversed(events) if event["kind"] == "stage"), None)
        needs_rewards = not settings or settings.algorithm.reads_rewards
        self._symptoms = Symptoms({event["kind"]: event["step"] for event in events}, needs_rewards)
        self._views: dict[str, View] = {}
        if settings and settings.tracking.wandb_project:
            self._views["wandb"] = self._replayed(WandbRun(self.folder, self._config, resumed=finished_steps > 0))
        self._open_board()
        self._progress = Progress("step", total_steps, finished_steps)

    def __enter__(self) -> Self:
        self._report()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.close()
        for view in self._views.values():
            view.close()

    def evaluation_of(self, name: str) -> Record | None:
        return self._latest_results().get(name)

    def log_step(self, step: int, groups: Rollouts, metrics: Mapping[str, float]) -> None:
        self.episode_log.write(step, groups)
        digests = {digest for group in groups.summaries for digest in group.image_digests}
        thumbnails = len(digests) if self.episode_log.has_thumbnails(step) else 0
        own = step_metrics(groups.summaries, self._mixed_envs) | {"episodes/thumbnails": thumbnails}
        record = plain({"step": step, **own, **metrics, "time/unix": time.time()})
        append_record(self._metrics_path, record)
        for view in self._views.values():
            self._show(view, record)
        self._log_events(step, groups.summaries)
        self._step = step
        self.training_seconds += record.get("time/step", 0)
        loss = record.get("loss/sft")
        self._progress.advance(step, record["reward/mean"], loss, self._max_seconds - self.training_seconds)
        self._report()

    def log_eval(self, step: int, name: str, results: Record) -> None:
        """`name` is "baseline", "warm_start" or "model". A second one of that name and step replaces the first."""
        key = {"step": step, "name": name, "scoring": self._scoring}
        entry = plain(key | {"time/unix": time.time(), "results": results})
        if name in self._latest and self._latest[name]["step"] >= step:
            others = [old for old in read_records(self._history_path) if key != {own: old.get(own) for own in key}]
            self._write_history(others)
            self._views["board"].close()
            self._open_board()
        append_record(self._history_path, entry)
        self._latest[name] = entry
        write_json(self.folder / "eval.json", self._latest_results())
        for view in self._views.values():
            self._show(view, entry)
        reward, metric = score_of(entry["results"]), entry["results"].get("judged_by", "reward")
        what = f"{metric} on training rows" if entry["results"].get("training_rows") else f"held-out {metric}"
        value = "none scored" if reward is None else f"{reward:.3f}"
        notify(f"step {step}: {what} of the {name.replace('_', ' ')}: {value}")
        self._report()
        if name != "model":
            self._progress.restart_clock()

    def note_rescoring(self, changed: Sequence[str]) -> None:
        """`changed` are the keys in which the scoring record differs from that of the earlier steps."""
        if changed:
            text = f"Rewards from here on do not compare with earlier ones, after a change of {', '.join(changed)}."
            append_record(self._events_path, {"step": self._step, "kind": RESCORED, "text": text})
            notify(text)
        if "baseline" not in self._latest and self._history_path.exists() and self._config["eval"]["num_episodes"]:
            notify("Earlier evaluations may have been scored in another way, so the baseline is evaluated again.")

    def flush(self) -> None:
        """Put every logged step on the disk, so that no checkpoint is ahead of the logs."""
        for path in filter(Path.exists, (self._metrics_path, self._history_path, self._events_path)):
            sync(path)
        for view in self._views.values():
            view.flush()

    def checkpoint_saved(self) -> None:
        self._on_checkpoint()

    def finish(self, best_step: int | None = None) -> Record:
        self.flush()
        self._progress.close()
        records, results = read_records(self._metrics_path), self._latest_results()
        _write_metrics_table(self.folder / "metrics.parquet", records)
        summary: Record = {
            "final_reward": self._final_reward(records),
            "total_steps": self._step,
            "best_step": best_step,
            "total_episodes": sum(record["episodes/count"] for record in records),
            "metrics_dataset": str(self.folder / "metrics.parquet"),
            "evaluation": str(self.folder / "eval.json") if results else None,
        }
        write_json(self.folder / "summary.json", summary)
        if results:
            model = results.get("model", {})
            print(
                results_table(results, run_headings(bool(model.get("supervised_steps")), bool(model.get("rl_steps"))))
            )
        reward = "" if summary["final_reward"] is None else f", final training reward {summary['final_reward']:.3f}"
        minutes = f"{self.training_seconds / 60:.1f} minutes of training"
        print(f"{summary['total_steps']} steps, {summary['total_episodes']} episodes, {minutes}{reward}")
        print(f"The run is in {self.folder}")
        if best_step is not None:
            print(f"Its best checkpoint is step {best_step}: {self.folder / 'checkpoints' / 'best'}")
        if page := self._on_checkpoint():
            print(f"Its report is {page}")
        return summary

    def _report(self) -> None:
        if (start := time.monotonic()) >= self._report_due:
            self._on_progress()
            self._report_due = start + (time.monotonic() - start) / REPORT_SHARE

    def _log_events(self, step: int, groups: Sequence[GroupSummary]) -> None:
        stage = max((group.task.stage for group in groups), key=lambda stage: stage.index, default=None)
        if stage and stage.index != self._stage:
            self._stage = stage.index
            append_record(self._events_path, {"step": step, "kind": "stage", "stage": stage.index, "text": stage.name})
        for kind, text in self._symptoms.warnings(step, groups):
            append_record(self._events_path, {"step": step, "kind": kind, "text": text})
            notify(f"warning, step {step}: {text}")

    def _rewind(self, finished_steps: int) -> None:
        # With no checkpoint, nothing says that an old baseline is of this model and data, so it goes too.
        last_kept = finished_steps or -1
        for name in ("summary.json", "metrics.parquet"):
            (self.folder / name).unlink(missing_ok=True)
        for path in (self._metrics_path, self._events_path):
            write_records(path, [record for record in read_records(path) if record["step"] <= last_kept])
        self._write_history([entry for entry in read_records(self._history_path) if entry["step"] <= last_kept])
        for name in ("episodes", "evaluations"):
            for step, path in step_files(self.folder / name):
                if step > last_kept:
                    path.unlink()

    def _open_board(self) -> None:
        self._views["board"] = self._replayed(Board(self.folder / "tensorboard", self._config))

    def _replayed(self, view: View) -> View:
        past = read_records(self._metrics_path) + comparable(read_records(self._history_path), self._scoring)
        for record in sorted(past, key=lambda record: record["step"]):
            self._show(view, record)
        return view

    def _show(self, view: View, record: Record) -> None:
        """`record` is a line of metrics.jsonl or of evaluations.jsonl."""
        samples = samples_of(self.folder, record["step"]) if record.get("episodes/thumbnails") else []
        values = {"eval": record["results"]} if "results" in record else record
        view.add(record["step"], record["time/unix"], values, samples)

    def _write_history(self, history: Sequence[Record]) -> None:
        self._latest = {entry["name"]: entry for entry in comparable(history, self._scoring)}
        if history:
            write_records(self._history_path, history)
        else:
            self._history_path.unlink(missing_ok=True)
        if self._latest:
            write_json(self.folder / "eval.json", self._latest_results())
        else:
            (self.folder / "eval.json").unlink(missing_ok=True)

    def _latest_results(self) -> Record:
        return {name: entry["results"] for name, entry in self._latest.items()}

    def _final_reward(self, records: Sequence[Record]) -> float | None:
        rewards: list[float] = []
        for record in reversed(records):
            path = step_file(self.folder / "episodes", record["step"])
            if len(rewards) < FINAL_EPISODES and record["reward/mean"] is not None:
                rows = read_step(path, ["reward", "scripted"])
                rewards[:0] = [row["reward"] for row in rows if row["reward"] is not None and not row["scripted"]]
        return fmean(rewards[-FINAL_EPISODES:]) if rewards else None


def _write_metrics_table(path: Path, records: Sequence[Record]) -> None:
    """A column for every key that any step has."""
    types = {key: pa.float64() for record in records for key in record if key != "step"}
    with replacing(path) as partial:
        pq.write_table(pa.Table.from_pylist(records, pa.schema({"step": pa.int64(), **types})), partial)
