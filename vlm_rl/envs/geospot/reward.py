"""GeoSpot's reward: a weighted mean over the fields that the stage asks for and the row has labels for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlm_rl.envs.geospot.gazetteer import gazetteer
from vlm_rl.envs.geospot.parser import Guess, parse_reply
from vlm_rl.envs.geospot.places import FIELDS, distance_km
from vlm_rl.envs.geospot.truth import Labels, Truth, locate, read_labels
from vlm_rl.envs.options import require_number
from vlm_rl.errors import UserError
from vlm_rl.types import Reply, Task

DEFAULT_NEAR_MISS = 0.5


@dataclass(frozen=True, slots=True)
class Goal:
    """What a stage asks for."""

    weights: Mapping[str, float]  # only those above 0
    tolerance_km: float


LAST_STAGE = Goal({"country": 0.3, "region": 0.2, "city": 0.2, "coordinates": 0.3}, 25.0)


def stage_goal(params: Mapping[str, Any]) -> Goal:
    key = "curriculum.stages.N.params"
    weights = params.get("weights", LAST_STAGE.weights)
    tolerance_km = params.get("tolerance_km", LAST_STAGE.tolerance_km)
    if unknown := set(params) - {"weights", "tolerance_km"}:
        raise UserError(f"{key} has {sorted(unknown)}: geospot reads weights and tolerance_km")
    if not isinstance(weights, Mapping) or set(weights) - set(FIELDS):
        raise UserError(f"{key}.weights is {weights}: give a weight to any of {', '.join(FIELDS)}")
    for field, weight in weights.items():
        require_number(f"{key}.weights.{field}", weight)
    require_number(f"{key}.tolerance_km", tolerance_km)
    if tolerance_km <= 0 or not any(weights.values()) or min(weights.values()) < 0:
        raise UserError(f"{key} is {params}: tolerance_km and one weight must be above 0, and no weight below")
    return Goal({field: weights[field] for field in FIELDS if weights.get(field)}, tolerance_km)


def goal_of(task: Task) -> Goal:
    """A row with no label for any field of the stage is asked for everything, at the stage's tolerance."""
    if task.evaluation and task.row.ground_truth is None:  # as in `vlm_rl.predict`
        return stage_goal(task.stage.params)
    goal = LAST_STAGE if task.evaluation else stage_goal(task.stage.params)
    if _labelled_weights(goal, read_labels(task.row.ground_truth)):
        return goal
    return Goal(LAST_STAGE.weights, goal.tolerance_km)


def read(reply: Reply, task: Task) -> tuple[Guess, Truth]:
    truth = locate(read_labels(task.row.ground_truth))
    return parse_reply(reply.text, truth.unlisted), truth


def location_reward(reply: Reply, task: Task, near_miss: float = DEFAULT_NEAR_MISS) -> float:
    return score(*read(reply, task), goal_of(task), near_miss)


def format_reward(reply: Reply, task: Task) -> float:
    """The fraction of the requested fields that have a readable answer under their own label."""
    guess, asked = read(reply, task)[0], goal_of(task).weights
    answered = guess.labelled & {*guess.names, "coordinates"}
    return sum(field in answered for field in asked) / len(asked)


def score(guess: Guess, truth: Truth, goal: Goal, near_miss: float) -> float:
    weights = _labelled_weights(goal, truth.labels)
    earned = sum(w * _field_score(field, guess, truth, goal.tolerance_km, near_miss) for field, w in weights.items())
    return earned / sum(weights.values())


def is_right(field: str, guess: Guess, truth: Truth) -> bool:
    return field in guess.names and truth.places[field] in guess.names[field].places


def _field_score(field: str, guess: Guess, truth: Truth, tolerance_km: float, near_miss: float) -> float:
    if field == "coordinates":
        if not guess.position or not truth.position:
            return 0.0
        return math.exp(-distance_km(guess.position, truth.position) / tolerance_km)
    if is_right(field, guess, truth):
        return 1.0
    if field not in guess.names or truth.position is None:
        return 0.0
    # Use the likeliest place of that name. With the nearest one, "San Jose" would be close to everywhere.
    km = gazetteer().distance_km(guess.names[field].places[0], truth.position)
    return 0.0 if km is None else near_miss * math.exp(-km / tolerance_km)


def _labelled_weights(goal: Goal, labels: Labels) -> dict[str, float]:
    return {field: weight for field, weight in goal.weights.items() if getattr(labels, field)}
