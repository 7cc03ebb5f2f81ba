"""What a run's training cost, in time and in tokens."""

from collections.abc import Sequence
from statistics import fmean

from vlm_rl.report.runs import Run


def mean_seconds(runs: Sequence[Run]) -> float | None:
    """Return the mean training time, or None if no step was timed."""
    return fmean(max(run.seconds_by_step.values(), default=0) for run in runs) or None


def reply_tokens(run: Run) -> int | None:
    """Return the number of sampled and demonstrated reply tokens, or None if the logs do not tell."""
    counts = []
    for record in run.metrics:
        if "episodes/tokens" in record:
            counts.append(record["episodes/tokens"])
        elif record.get("episodes/scripted"):  # earlier releases did not count the tokens of demonstrations
            return None
        elif record.get("reply/tokens_mean") is not None:
            counts.append(record["reply/tokens_mean"] * record.get("episodes/count", 0))
    return round(sum(counts)) if counts else None


def as_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds < 60:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3 * 3600 else f"{seconds / 3600:,.1f} h"
