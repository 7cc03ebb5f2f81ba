"""What a run's training cost, in time and in tokens."""

from vlm_rl.report.runs import Run


def seconds_by_step(run: Run) -> dict[int, float]:
    """Return the training time up to the end of each step, without evaluations. It is empty if no step was timed."""
    evaluated = {entry["step"]: entry["time/unix"] for entry in run.history if "time/unix" in entry}
    elapsed, total = {}, 0.0
    for record in run.metrics:
        if (seconds := record.get("time/step")) is None:
            continue
        # In earlier releases, `time/step` includes the evaluation before the step.
        if (since := record.get("time/unix", 0) - evaluated.get(record["step"] - 1, 0)) > 0:
            seconds = min(seconds, since)
        elapsed[record["step"]] = total = total + seconds
    return {0: 0.0, **elapsed} if elapsed else {}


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
