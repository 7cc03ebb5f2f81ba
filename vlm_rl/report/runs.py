"""What a job's folder holds, whether it has finished, is going on or has failed."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from vlm_rl.errors import UserError
from vlm_rl.tracking.episodes import step_file
from vlm_rl.tracking.files import Record, read_records
from vlm_rl.tracking.provenance import check_run_format
from vlm_rl.tracking.views import leaves

SEARCH_DEPTH = 4  # hydra.sweep.subdir may name a folder within folders
_SECRET = re.compile(r"(api_?key|secret|password|authorization|(\b|_)token)$", re.IGNORECASE)


@dataclass(slots=True)
class Run:
    folder: Path
    settings: Record = field(default_factory=dict)  # by dotted key
    metrics: list[Record] = field(default_factory=list)
    events: list[Record] = field(default_factory=list)
    history: list[Record] = field(default_factory=list)  # of evaluations
    results: Record = field(default_factory=dict)  # eval.json
    summary: Record = field(default_factory=dict)
    fault: str | None = None  # why it could not be read

    @classmethod
    def read(cls, folder: Path) -> Self:
        check_run_format(folder)
        history = _read_log(folder / "evaluations.jsonl")
        return cls(
            folder,
            settings=_without_secrets(_read_object(folder / "config.yaml", yaml.safe_load)),
            metrics=_read_log(folder / "metrics.jsonl"),
            events=_read_log(folder / "events.jsonl"),
            history=history,
            # The history also names the episodes' files, so the two agree while the run goes on.
            results={entry["name"]: entry["results"] for entry in history} or _read_object(folder / "eval.json"),
            summary=_read_object(folder / "summary.json"),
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
            return f"finished {self.summary['total_steps']:,} steps"
        if self.metrics:
            return f"unfinished, at step {self.metrics[-1]['step']} of {self.settings.get('trainer.total_steps', '?')}"
        return "no step yet: failed or starting"

    @property
    def titles(self) -> dict[str, str]:
        """What the page calls the two models."""
        before, after = ("Baseline", "Model") if self.is_evaluation else ("Before", "After")
        return {"baseline": before, "model": after}

    def evaluated_step(self, name: str) -> int:
        return max((entry["step"] for entry in self.history if entry["name"] == name), default=0)

    def evaluation_file(self, name: str, *control: str) -> Path:
        if self.is_evaluation and name == "model" and not control:
            return step_file(self.folder / "episodes", 0)
        return step_file(self.folder / "evaluations", self.evaluated_step(name), name, *control)


def is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("provenance.json", "metrics.jsonl", "eval.json"))


def find_jobs(folder: Path, depth: int = SEARCH_DEPTH, in_sweep: bool = False) -> list[Path]:
    """The runs in and under a folder. In a sweep, a job that failed early has left an empty folder."""
    if is_run(folder):
        return [folder]
    children = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")]
    children.sort(key=lambda child: child.name.zfill(12) if child.name.isdigit() else child.name)
    sweeping = in_sweep or (folder / "multirun.yaml").is_file()
    jobs = [job for child in children if depth for job in find_jobs(child, depth - 1, sweeping)]
    return jobs or ([folder] if in_sweep else [])


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"cannot read {path} ({reason}): restore it, or remove it to do without") from None


def _read_object(path: Path, parse: Callable[[bytes], Any] = json.loads) -> Record:
    with reading(path):
        value = parse(path.read_bytes()) if path.exists() else {}
        if not isinstance(value, dict):
            raise ValueError("it holds no keys")
    return value


def _read_log(path: Path) -> list[Record]:
    with reading(path):
        return [record for record in read_records(path) if isinstance(record, dict) and "step" in record]


def _without_secrets(config: Record) -> Record:
    """By dotted key. Pages get passed around."""
    settings = {str(key): value for key, value in leaves(config, ".")}
    return settings | {key: "(hidden)" for key in settings if isinstance(settings[key], str) and _SECRET.search(key)}
