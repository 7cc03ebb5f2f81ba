"""What a run's training cost, in time and in tokens."""

from statistics import fmean

from vlm_rl.report.episodes import read_column
from vlm_rl.report.runs import Run
from vlm_rl.report.sizes import spread
from vlm_rl.tracking.episodes import step_file

MAX_COUNTED_STEPS = 500  # each takes a file to read


def training_seconds(run: Run) -> dict[int, float]:
    """Return the training time up to the end of each step, without evaluations. It is empty if no step was timed."""
    evaluated = {entry["step"]: entry["time/unix"] for entry in run.history if "time/unix" in entry}
    elapsed, total = {}, 0.0
    for record in run.metrics:
        if (seconds := record.get("time/step")) is None:
            continue
        # `time/step` may begin before an evaluation, but training began no earlier than that evaluation's end.
        if (since := record.get("time/unix", 0) - evaluated.get(record["step"] - 1, 0)) > 0:
            seconds = min(seconds, since)
        elapsed[record["step"]] = total = total + seconds
    return {0: 0.0, **elapsed} if elapsed else {}


def reply_tokens(run: Run) -> int | None:
    """Return the number of sampled and demonstrated reply tokens, or None if the logs do not tell."""
    counts = [
        record["reply/tokens_mean"] * (record["episodes/count"] - record.get("episodes/scripted", 0))
        for record in run.metrics
        if record.get("reply/tokens_mean") is not None
    ]
    if steps := run.supervised_steps:  # the metrics leave demonstrations out, so the episodes are read
        paths = (step_file(run.folder / "episodes", step) for step in spread(range(1, steps + 1), MAX_COUNTED_STEPS))
        if not (logged := [episodes for path in paths if (episodes := read_column(path, "turn_lengths"))]):
            return None
        counts.append(steps * fmean(sum(map(sum, episodes)) for episodes in logged))
    return round(sum(counts)) if counts else None


def as_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds < 60:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3 * 3600 else f"{seconds / 3600:,.1f} h"
