"""A training run's logs. The two JSON Lines files are the record, and the other views are made from them."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from vlm_rl.tracking.board import Board
from vlm_rl.tracking.console import Progress, notify, results_table
from vlm_rl.tracking.episodes import EpisodeTable, episode_rows, step_file, step_files, thumbnails_of, write_thumbnails
from vlm_rl.tracking.evaluations import Evaluation, write_episodes
from vlm_rl.tracking.files import Record, append_record, plain, read_records, replacing, sync, write_json, write_records
from vlm_rl.tracking.metrics import step_metrics
from vlm_rl.tracking.provenance import check_run_format
from vlm_rl.types import Group

FINAL_EPISODES = 100


class Log:
    """What the loop reports to. This one keeps nothing, and serves the ranks after the first."""

    @property
    def has_baseline(self) -> bool:
        return False

    def log_step(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float]) -> None: ...

    def log_eval(self, step: int, name: str, evaluation: Evaluation) -> None: ...

    def flush(self) -> None: ...

    def checkpoint_saved(self) -> None: ...


class RunLog(Log):
    """Log a step before saving its checkpoint: opening the log drops everything after `finished_steps`.

    `mixed_envs` keeps the per-env metrics coming in steps that happen to draw from one env alone.
    """

    def __init__(self, folder: Path, total_steps: int, finished_steps: int, mixed_envs: bool = False) -> None:
        check_run_format(folder)
        self.folder = folder.absolute()
        self._step, self._mixed_envs = finished_steps, mixed_envs
        self._metrics_path = self.folder / "metrics.jsonl"
        self._history_path = self.folder / "evaluations.jsonl"
        self._rewind(finished_steps)
        self._board = self._replay_board()
        self._progress = Progress("step", total_steps, finished_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.close()
        self._board.close()

    @property
    def has_baseline(self) -> bool:
        return "baseline" in self._latest_results()

    def log_step(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        episodes = EpisodeTable()
        episodes.add([row for slot, group in enumerate(groups) for row in episode_rows(group, slot)])
        episodes.write(step_file(self.folder / "episodes", step), step)
        write_thumbnails(self.folder, thumbnails_of(groups[:1]))
        record = plain({"step": step, **step_metrics(groups, self._mixed_envs), **metrics, "time/unix": time.time()})
        append_record(self._metrics_path, record)
        self._board.add(step, record["time/unix"], record)
        self._step = step
        self._progress.advance(step, record["reward/mean"])

    def log_eval(self, step: int, name: str, evaluation: Evaluation) -> None:
        """`name` is "baseline" or "model". A second evaluation of that name and step replaces the first."""
        write_episodes(self.folder, step, name, evaluation)
        history = read_records(self._history_path)
        others = [entry for entry in history if (entry["step"], entry["name"]) != (step, name)]
        entry = plain({"step": step, "name": name, "time/unix": time.time(), "results": evaluation.results})
        self._write_history([*others, entry])
        if len(others) == len(history):
            self._board.add(step, entry["time/unix"], {"eval": entry["results"]})
        else:
            self._board.close()
            self._board = self._replay_board()
        reward = entry["results"]["reward"]
        notify(f"step {step}: held-out reward of the {name}: {'none scored' if reward is None else f'{reward:.3f}'}")
        if name == "baseline":
            self._progress.restart_clock()

    def flush(self) -> None:
        """Put every logged step on the disk, so that no checkpoint is ahead of the logs."""
        sync(self._metrics_path)
        self._board.flush()

    def finish(self) -> Record:
        self.flush()
        self._progress.close()
        records, results = read_records(self._metrics_path), self._latest_results()
        _write_metrics_table(self.folder / "metrics.parquet", records)
        summary: Record = {
            "final_reward": self._final_reward(records),
            "total_steps": self._step,
            "total_episodes": sum(record["episodes/count"] for record in records),
            "metrics_dataset": str(self.folder / "metrics.parquet"),
            "evaluation": str(self.folder / "eval.json") if results else None,
        }
        write_json(self.folder / "summary.json", summary)
        if results:
            print(results_table(results, {"baseline": "before", "model": "after"}))
        reward = "" if summary["final_reward"] is None else f", final training reward {summary['final_reward']:.3f}"
        print(f"{summary['total_steps']} steps, {summary['total_episodes']} episodes{reward}")
        print(f"The run is in {self.folder}")
        return summary

    def _rewind(self, finished_steps: int) -> None:
        # With no checkpoint, nothing says that an old baseline is of this model and data, so it goes too.
        last_kept = finished_steps or -1
        for name in ("summary.json", "metrics.parquet"):
            (self.folder / name).unlink(missing_ok=True)
        write_records(self._metrics_path, [r for r in read_records(self._metrics_path) if r["step"] <= last_kept])
        self._write_history([entry for entry in read_records(self._history_path) if entry["step"] <= last_kept])
        for name in ("episodes", "evaluations"):
            for step, path in step_files(self.folder / name):
                if step > last_kept:
                    path.unlink()

    def _replay_board(self) -> Board:
        board = Board(self.folder / "tensorboard")
        for record in read_records(self._metrics_path):
            board.add(record["step"], record["time/unix"], record)
        for entry in read_records(self._history_path):
            board.add(entry["step"], entry["time/unix"], {"eval": entry["results"]})
        return board

    def _write_history(self, history: Sequence[Record]) -> None:
        if history:
            write_records(self._history_path, sorted(history, key=lambda entry: entry["step"]))
            write_json(self.folder / "eval.json", self._latest_results())
        else:
            self._history_path.unlink(missing_ok=True)
            (self.folder / "eval.json").unlink(missing_ok=True)

    def _latest_results(self) -> Record:
        return {entry["name"]: entry["results"] for entry in read_records(self._history_path)}

    def _final_reward(self, records: Sequence[Record]) -> float | None:
        rewards: list[float] = []
        for record in reversed(records):
            path = step_file(self.folder / "episodes", record["step"])
            if len(rewards) < FINAL_EPISODES and record["reward/mean"] is not None and path.exists():
                rows = pq.ParquetFile(path).read(["reward", "scripted"]).to_pylist()
                rewards[:0] = [row["reward"] for row in rows if row["reward"] is not None and not row["scripted"]]
        return fmean(rewards[-FINAL_EPISODES:]) if rewards else None


def _write_metrics_table(path: Path, records: Sequence[Record]) -> None:
    """A column for every key that any step has."""
    types = {key: pa.float64() for record in records for key in record if key != "step"}
    with replacing(path) as partial:
        pq.write_table(pa.Table.from_pylist(records, pa.schema({"step": pa.int64(), **types})), partial)
