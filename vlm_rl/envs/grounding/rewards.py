"""Each pairs the reply's objects with the true ones, one to one and as well as can be, so extra guesses cost."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from vlm_rl.envs.grounding.objects import GroundedReply, Located, comparable
from vlm_rl.errors import UserError
from vlm_rl.types import Task

Fit = Callable[[Located, Located], float]


def box_iou(one: Sequence[float], other: Sequence[float]) -> float:
    width, height = (max(min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]), 0) for axis in (0, 1))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)) - width * height
    return width * height / union if union else 0.0


def iou(reply: GroundedReply, task: Task, match_labels: bool = True) -> dict[str, Any]:
    """The pairs' IoU, summed, over the larger of the two counts."""
    total, found, true = _paired(reply, _overlap, match_labels)
    score = total / max(found, true) if found or true else float(reply.found is not None)
    return {"score": score, "iou": score}


def f1(reply: GroundedReply, task: Task, threshold: float = 0.5, match_labels: bool = True) -> dict[str, Any]:
    if not 0 < threshold <= 1:
        raise UserError(f"the threshold of grounding's f1 is {threshold}: give an IoU above 0 and up to 1")
    return _f1("f1", reply, *_paired(reply, lambda *pair: _overlap(*pair) >= threshold, match_labels))


def point_in_box(reply: GroundedReply, task: Task, match_labels: bool = True) -> dict[str, Any]:
    """F1, where a point must lie in its box. A box stands for its centre."""
    figures = _f1("point_in_box", reply, *_paired(reply, _is_inside, match_labels))
    return {key: figures[key] for key in ("score", "point_in_box")}


def _f1(name: str, reply: GroundedReply, hits: float, found: int, true: int) -> dict[str, Any]:
    score = 2 * hits / (found + true) if found or true else float(reply.found is not None)
    shares = {key: hits / count for key, count in (("precision", found), ("recall", true)) if count}
    return {"score": score, name: score, **shares}


def _overlap(guess: Located, truth: Located) -> float:
    return box_iou(guess.position, truth.position) if len(guess.position) == 4 else 0.0


def _is_inside(guess: Located, truth: Located) -> float:
    (x, y), (left, top, right, bottom) = guess.center, truth.position
    return left <= x <= right and top <= y <= bottom


def _paired(reply: GroundedReply, fit: Fit, match_labels: bool) -> tuple[float, int, int]:
    """The best total fit, and how many objects were found and are true."""
    if not isinstance(reply, GroundedReply):
        raise UserError("grounding's rewards need env=grounding or env=pointing, which read the reply's positions")
    guesses, truths = reply.found or (), reply.truths
    one_kind = len({comparable(truth.label) for truth in truths}) == 1

    def may_pair(guess: Located, truth: Located) -> bool:
        is_alike = comparable(guess.label) == comparable(truth.label) or not truth.label
        return not match_labels or is_alike or (one_kind and not guess.label)

    fits = np.array([[may_pair(guess, truth) and fit(guess, truth) for truth in truths] for guess in guesses], float)
    fits = fits.reshape(len(guesses), len(truths))
    return float(fits[linear_sum_assignment(fits, maximize=True)].sum()), len(guesses), len(truths)
