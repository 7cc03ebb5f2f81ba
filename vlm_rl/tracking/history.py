"""What a run's logs tell: its training time, and which evaluations compare, being of its present scoring record."""

import hashlib
import json
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from vlm_rl.tracking.files import Record, read_records
from vlm_rl.tracking.provenance import read_provenance

RESCORED = "scoring"  # the kind of event after which rewards mean something else


def scoring_id(folder: Path) -> str | None:
    """A digest of the record, which each evaluation carries. A folder from before format 3 has none."""
    record = read_provenance(folder).get("scoring")
    return record and hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def score_of(results: Record) -> float | None:
    """What ranks an evaluation: its reward, unless no reward applies to it."""
    return results.get(results.get("judged_by", "reward"))


def training_seconds(folder: Path, last_step: int) -> float:
    """The time that the run's steps took, up to that one, over all the jobs that it was resumed in."""
    metrics = [record for record in read_records(folder / "metrics.jsonl") if record["step"] <= last_step]
    return max(seconds_by_step(metrics, read_records(folder / "evaluations.jsonl")).values(), default=0.0)


def seconds_by_step(metrics: Sequence[Record], evaluations: Sequence[Record]) -> dict[int, float]:
    """The training time up to the end of each step, without evaluations. It is empty if no step was timed."""
    evaluated = {entry["step"]: entry["time/unix"] for entry in evaluations if "time/unix" in entry}
    elapsed, total = {}, 0.0
    for record in metrics:
        if (seconds := record.get("time/step")) is None:
            continue
        # In earlier releases, which counted no tokens, `time/step` includes the evaluation before the step.
        since = record.get("time/unix", 0) - evaluated.get(record["step"] - 1, 0)
        if "episodes/tokens" not in record and since > 0:
            seconds = min(seconds, since)
        elapsed[record["step"]] = total = total + seconds
    return {0: 0.0, **elapsed} if elapsed else {}


def comparable(history: Sequence[Record], scoring: str | None) -> list[Record]:
    """Those since the last change. An earlier period with the same record does not count: its baseline is replaced."""
    return list(takewhile(lambda entry: entry.get("scoring") == scoring, reversed(history)))[::-1]


def changed_keys(folder: Path, record: Record) -> list[str]:
    """In which the folder's record differs from this one, if it has one."""
    stored = read_provenance(folder).get("scoring", record)
    return [key for key in stored | record if stored.get(key) != record.get(key)]
