"""Reads a job's folder, whether the job has finished, is running or has failed."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import yaml

from vlm_rl.errors import UserError
from vlm_rl.evaluation.rows import ROW_COLUMNS
from vlm_rl.models.trained import checkpoints_in
from vlm_rl.tracking.console import run_headings
from vlm_rl.tracking.episodes import read_step, step_file
from vlm_rl.tracking.files import Record, read_records
from vlm_rl.tracking.history import comparable, scoring_id, seconds_by_step
from vlm_rl.tracking.provenance import read_provenance
from vlm_rl.utils.disk import is_locked
from vlm_rl.utils.nested import leaves
from vlm_rl.utils.secrets import secrets_in, without_known_secrets, without_secrets

SEARCH_DEPTH = 4  # hydra.sweep.subdir may name a folder within folders
SWEEP_FILE = "multirun.yaml"
SUPERVISED = "supervised"
MODELS = ("baseline", "warm_start", "model")  # the names of a run's evaluations, in the order of training


@dataclass(slots=True)
class Run:
    folder: Path
    settings: Record = field(default_factory=dict)  # by dotted key, with digests of the reward's code and the rows
    metrics: list[Record] = field(default_factory=list)
    events: list[Record] = field(default_factory=list)
    history: list[Record] = field(default_factory=list)  # of the evaluations that compare with the last
    results: Record = field(default_factory=dict)  # eval.json
    summary: Record = field(default_factory=dict)
    fault: str | None = None  # why it could not be read
    is_running: bool = False
    secrets: Collection[str] = field(default=(), repr=False)  # that an earlier release left in its config and logs
    _rows: dict[str, list[Record]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, folder: Path) -> Self:
        scoring = read_provenance(folder).get("scoring", {})
        digests = {key: value for key, value in scoring.items() if key.endswith((".code", ".fingerprint"))}
        history = comparable(_read_log(folder / "evaluations.jsonl"), scoring_id(folder))
        secrets = secrets_in(config := read_config(folder / "config.yaml"))
        return cls(
            folder,
            settings=leaves(without_secrets(config)) | digests,
            metrics=_read_log(folder / "metrics.jsonl"),
            events=without_known_secrets(_read_log(folder / "events.jsonl"), secrets),
            history=history,
            # The history also names the episodes' files, so the two agree while the run goes on.
            results=_latest_results(history) or read_object(folder / "eval.json"),
            summary=read_object(folder / "summary.json"),
            is_running=is_locked(folder),
            secrets=secrets,
        )

    @property
    def is_evaluation(self) -> bool:
        return bool(self.results) and not self.history and not self.metrics

    @property
    def status(self) -> str:
        if self.fault:
            return f"unreadable: {self.fault}"
        if self.is_evaluation:
            return "evaluation"
        if self.summary:
            steps = self.summary["total_steps"]
            is_timed_out = self.settings.get("trainer.max_minutes") and steps < self.settings["trainer.total_steps"]
            return f"finished {steps:,} steps" + ", at its time limit" * bool(is_timed_out)
        place = f"step {self.steps} of {self.settings.get('trainer.total_steps', '?')}"
        if self.is_running:
            return f"unfinished: running, at {place}"
        return f"unfinished: stopped or killed at {place}" if self.metrics else "no step yet: failed or starting"

    @property
    def is_unfinished(self) -> bool:
        return not (self.is_evaluation or self.summary)

    @property
    def last_checkpoint(self) -> int | None:
        return max(checkpoints_in(self.folder), default=None)

    @property
    def steps(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def seconds_by_step(self) -> dict[int, float]:
        return seconds_by_step(self.metrics, self.history)

    @property
    def supervised_steps(self) -> int:
        """How many of the steps so far were supervised. They come first."""
        if self.settings.get("algorithm.name") == "sft":
            return self.steps
        if (model := self.results.get("model", {})).get("rl_steps"):  # a resume may have changed trainer.sft_steps
            return model["supervised_steps"]
        return min(self.settings.get("trainer.sft_steps") or 0, self.steps)

    @property
    def boundary(self) -> int | None:
        """The last step of the warm start, if RL steps have followed it."""
        return self.supervised_steps if 0 < self.supervised_steps < self.steps else None

    @property
    def method(self) -> str | None:
        """What has trained the model. The algorithm's name alone would take the credit for a warm start."""
        name = self.settings.get("algorithm.name")
        if name == "sft" or 0 < self.supervised_steps == self.steps:
            return SUPERVISED
        has_warm_start = self.settings.get("trainer.sft_steps") and not self.is_evaluation
        return f"warm start + {name}" if has_warm_start else name

    @property
    def latest(self) -> str:
        """The name of the evaluation of the most trained model."""
        return next((name for name in reversed(MODELS) if name in self.results), "model")

    def evaluated_rows(self, name: str) -> list[Record]:
        """The `ROW_COLUMNS` of the latest evaluation of that name; no episodes if there is none."""
        if name in self.results and name not in self._rows:
            with reading(path := self.evaluation_file(name)):
                self._rows[name] = read_step(path, ROW_COLUMNS)
        return self._rows.get(name, [])

    @property
    def titles(self) -> dict[str, str]:
        """What the page calls each of `MODELS`."""
        has_rl = "warm_start" in self.results
        own = run_headings(has_rl or 0 < self.evaluated_step("model") <= self.supervised_steps, has_rl)
        titles = {name: name.replace("_", " ") for name in MODELS} | ({} if self.is_evaluation else own)
        return {name: title[0].upper() + title[1:] for name, title in titles.items()}

    def evaluated_step(self, name: str) -> int:
        return max((entry["step"] for entry in self.history if entry["name"] == name), default=0)

    def until(self, step: int) -> "Run":
        """The run as it stood at that step. Its `model` is an evaluation of that very step, or there is none."""
        history = [
            one for one in self.history if one["step"] == step or (one["step"] < step and one["name"] != "model")
        ]
        metrics = [record for record in self.metrics if record["step"] <= step]
        return replace(self, metrics=metrics, history=history, results=_latest_results(history))

    def evaluation_file(self, name: str, *control: str) -> Path:
        if self.is_evaluation and name == "model" and not control:
            return step_file(self.folder / "episodes", 0)
        return step_file(self.folder / "evaluations", self.evaluated_step(name), name, *control)


def _latest_results(history: Sequence[Record]) -> Record:
    """`warm_start` and `model` are both kept only if RL steps lie between them."""
    latest = {entry["name"]: entry for entry in history}
    if {"warm_start", "model"} <= latest.keys():
        gap = latest["model"]["step"] - latest["warm_start"]["step"]
        if gap < 0:
            del latest["model"]
        elif not latest["model"]["results"].get("rl_steps", gap):
            del latest["warm_start"]
    return {name: entry["results"] for name, entry in latest.items()}


def is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("provenance.json", "metrics.jsonl", "eval.json"))


def find_jobs(folder: Path, depth: int = SEARCH_DEPTH, in_sweep: bool = False) -> list[Path]:
    """The runs in and under a folder. In a sweep, a job that failed early has left an empty folder."""
    if is_run(folder):
        return [folder]
    children = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")]
    children.sort(key=lambda child: child.name.zfill(12) if child.name.isdigit() else child.name)
    sweeping = in_sweep or (folder / SWEEP_FILE).is_file()
    jobs = [job for child in children if depth for job in find_jobs(child, depth - 1, sweeping)]
    return jobs or ([folder] if in_sweep else [])


def jobs_in(folders: Sequence[Path]) -> list[Path]:
    """Those of all the folders that the user has named, each once."""
    if not folders:
        raise UserError("there is nothing to report: name the folder of a run, an evaluation or a sweep")
    return list(dict.fromkeys(job for folder in folders for job in _jobs_of(folder)))


def _jobs_of(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder: name the output_dir of a run, an evaluation or a sweep")
    with reading(folder):
        jobs = find_jobs(folder)
    if not jobs:
        raise UserError(f"{folder} holds no run, evaluation or sweep: name a folder that was a job's output_dir")
    return jobs


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"cannot read {path} ({reason}): restore it, or remove it to leave it out") from None


def read_object(path: Path, parse: Callable[[bytes], Any] = json.loads) -> Record:
    with reading(path):
        value = parse(path.read_bytes()) if path.exists() else {}
        if not isinstance(value, dict):
            raise ValueError("it holds no keys")
    return value


def read_config(path: Path) -> Record:
    return read_object(path, partial(yaml.load, Loader=yaml.CSafeLoader))


def _read_log(path: Path) -> list[Record]:
    with reading(path):
        return [record for record in read_records(path) if isinstance(record, dict) and "step" in record]
