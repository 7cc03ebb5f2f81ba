"""Chooses a run's best checkpoint, and points the link `checkpoints/best` at it."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from statistics import fmean

from vlm_rl.models.trained import BEST, checkpoints_in
from vlm_rl.tracking.files import Record, read_records
from vlm_rl.tracking.history import RESCORED, comparable, score_of, scoring_id

log = logging.getLogger(__name__)

_RECENT_STEPS = 10
_warn_once = cache(log.warning)


def best_step(run: Path, unsaved: Iterable[int] = ()) -> int | None:
    """Choose by validation reward. If there is none, choose by training reward, or else take the last step."""
    steps = [*checkpoints_in(run), *unsaved]
    scores = _validation_rewards(_current_evaluations(run), steps) or _training_rewards(run, steps)
    return _highest(scores or dict.fromkeys(steps, 0.0))


def former_best_step(run: Path) -> int | None:
    """Return the best step under the previous scoring, until a model has been evaluated under the current one."""
    if any(entry["name"] == "model" for entry in _current_evaluations(run)):
        return None
    models = [entry for entry in read_records(run / "evaluations.jsonl") if entry["name"] != "baseline"]
    last = comparable(models, models[-1].get("scoring")) if models else []
    return _highest(_validation_rewards(last, checkpoints_in(run)))


def steps_worth_keeping(run: Path) -> set[int | None]:
    """Until there are two evaluations to compare, the step with the best training reward is kept too."""
    evaluated = [entry for entry in _current_evaluations(run) if entry["name"] == "model"]
    best_trained = _highest(_training_rewards(run, checkpoints_in(run))) if len(evaluated) < 2 else None
    return {best_step(run), former_best_step(run), best_trained}


def link_best(run: Path) -> None:
    """The link is relative, so the run's folder can be moved."""
    link, partial = run / "checkpoints" / BEST, run / "checkpoints" / f".{BEST}"
    if link.is_dir() and not link.is_symlink():  # the user's own, or left by a copy that followed links
        aside = link.rename(link.with_name(f"former_{BEST}_{time.time_ns()}"))
        log.warning(f"{link} was a folder, and not a link. It is now {aside.name}, which the run does not need.")
    if (step := best_step(run)) is None:
        link.unlink(missing_ok=True)
        return
    partial.unlink(missing_ok=True)
    try:
        partial.symlink_to(checkpoints_in(run)[step].name)
    except OSError as error:
        _warn_once(f"{link} cannot be made ({error.strerror}): see best_step in summary.json instead")
    else:
        partial.replace(link)


def _current_evaluations(run: Path) -> list[Record]:
    return comparable(read_records(run / "evaluations.jsonl"), scoring_id(run))


def _validation_rewards(evaluations: Iterable[Record], steps: Collection[int]) -> dict[int, float]:
    """Skip an evaluation in which most episodes failed, because the mean of the rest is not reliable."""
    results = {one["step"]: one["results"] for one in evaluations if one["step"] in steps}
    return {
        step: score
        for step, own in results.items()
        if (score := score_of(own)) is not None and 2 * own.get("failed", 0) <= own.get("episodes", 0)
    }


def _training_rewards(run: Path, steps: Iterable[int]) -> dict[int, float]:
    """Average over the steps just before each step, leaving out those from before the reward last changed."""
    changed = max((one["step"] for one in read_records(run / "events.jsonl") if one["kind"] == RESCORED), default=0)
    rewards = {one["step"]: one["reward/mean"] for one in read_records(run / "metrics.jsonl") if one["step"] > changed}
    recent = {step: [rewards.get(earlier) for earlier in range(step, step - _RECENT_STEPS, -1)] for step in steps}
    return {step: fmean(known) for step, own in recent.items() if (known := [one for one in own if one is not None])}


def _highest(scores: Mapping[int, float]) -> int | None:
    """Return the step with the highest score. The latest step wins a tie."""
    return max(scores, key=lambda step: (scores[step], step), default=None)
