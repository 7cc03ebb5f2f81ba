"""A reward as a weighted sum of named parts."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlm_rl.envs.options import require_number
from vlm_rl.errors import UserError
from vlm_rl.types import Reply, Task
from vlm_rl.utils.targets import check_arguments, describe_error, describe_place, load_target

RewardsConfig = Mapping[str, Mapping[str, Any] | None]
GroundTruths = Callable[[], Iterable[Any]]

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

NO_REWARD = "no_reward"  # the part that stands in where the algorithm needs no reward, and the env has none


@dataclass(frozen=True, slots=True, eq=False)
class _Part:
    name: str
    score: Callable[[Any, Task], Any]
    weight: float
    train_only: bool

    @property
    def scores_groups(self) -> bool:
        return next(iter(inspect.signature(self.score).parameters), "") == "replies"


class Rewards:
    """A part returns a number, or a dict of `score` and things to log. It is one of:

    - `function(reply, task, **options)`
    - `function(replies, task, **options)`, which returns as much for each of a group's replies
    - a class, built with the options and then called in either way; at weight 0 it is not built
    - verl's `compute_score(data_source, solution_str, ground_truth, extra_info, **options)`
    """

    def __init__(self, parts: RewardsConfig) -> None:
        if not isinstance(parts, Mapping):
            raise UserError("env.rewards holds named parts: write +env.rewards.NAME._target_=file.py:function")
        built = (_build_part(name, config) for name, config in parts.items() if config is not None)
        self._parts = [part for part in built if part]
        self._group_parts = [part for part in self._parts if part.scores_groups]

    def __call__(self, reply: Reply, task: Task) -> tuple[float | None, dict[str, Any]]:
        """The reward and what to log. If a part fails the reward is None, and `info["error"]` says why."""
        total, info = 0.0, dict[str, Any]()
        for part in self._parts:
            if (part.train_only and task.evaluation) or part in self._group_parts:
                continue
            try:
                score, details = _read_result(part.score(reply, task), part)
            except Exception as error:
                return None, {"error": f"env.rewards.{part.name}: {describe_error(error)}"}
            info |= details | {f"reward/{part.name}": score}
            total += part.weight * score
        return total, info

    def of_group(self, replies: Sequence[Reply], task: Task) -> list[tuple[float | None, dict[str, Any]]]:
        """What the parts that score a whole group add to each reply's reward, as `__call__` gives it."""
        found: list[tuple[float | None, dict[str, Any]]] = [(0.0, {})] * len(replies)
        for part in (part for part in self._group_parts if not (part.train_only and task.evaluation)):
            try:
                results = part.score(list(replies), task)
            except Exception as error:
                return [(None, {"error": f"env.rewards.{part.name}: {describe_error(error)}"})] * len(replies)
            results = results.tolist() if hasattr(results, "tolist") else results
            if not isinstance(results, list | tuple) or len(results) != len(replies):
                raise UserError(
                    f"env.rewards.{part.name}: {describe_place(part.score)} returned {results!r:.200} for "
                    f"{len(replies)} replies. Expected a list with a score for each."
                )
            found = [_added(*so_far, result, part) for so_far, result in zip(found, results, strict=True)]
        return found

    @property
    def scores_groups(self) -> bool:
        return bool(self._group_parts)

    @property
    def evaluates_groups(self) -> bool:
        return any(not part.train_only for part in self._group_parts)

    @property
    def weights(self) -> dict[str, float]:
        return {part.name: part.weight for part in self._parts}

    def __contains__(self, name: str) -> bool:
        return any(part.name == name for part in self._parts)

    @property
    def has_weight(self) -> bool:
        return any(part.weight for part in self._parts)

    @property
    def concurrency(self) -> int:
        return max((getattr(part.score, "concurrency", 1) for part in self._parts), default=1)

    @property
    def costly(self) -> bool:
        return any(getattr(part.score, "costly", False) for part in self._parts if not part.train_only)

    def prepare(self, ground_truths: GroundTruths, evaluation: bool) -> None:
        for part in self._parts:
            if hasattr(part.score, "prepare") and not (part.train_only and evaluation):
                part.score.prepare(ground_truths, evaluation)


def no_reward(reply: Reply, task: Task) -> float:
    return 0.0


def _added(total: float | None, info: dict[str, Any], result: Any, part: _Part) -> tuple[float | None, dict[str, Any]]:
    if total is None:
        return None, info
    try:
        score, details = _read_result(result, part)
    except UserError as error:
        return None, {"error": f"env.rewards.{part.name}: {error}"}
    return total + part.weight * score, info | details | {f"reward/{part.name}": score}


def _build_part(name: str, config: Mapping[str, Any]) -> _Part | None:
    key = f"env.rewards.{name}"
    if not isinstance(config, Mapping):
        raise UserError(f"{key}={config} is not a reward part: set {key}._target_ or {key}.weight")
    options = dict(config)
    target = load_target(options.pop("_target_", None), f"{key}._target_")
    weight, train_only = options.pop("weight", 1.0), options.pop("train_only", False)
    require_number(f"{key}.weight", weight)
    if not isinstance(train_only, bool):
        raise UserError(f"{key}.train_only must be true or false, not {train_only!r}")
    if not inspect.isclass(target):
        return _Part(name, _bind(target, options, key), weight, train_only)
    check_arguments(target, options, key)
    if weight == 0:
        return None
    try:
        score = target(**options)
    except Exception as error:
        raise UserError(f"{key}: {describe_error(error)}") from error
    if not callable(score):
        raise UserError(f"{key}: {target.__name__} needs a method __call__(self, reply, task)")
    return _Part(name, score, weight, train_only)


def _bind(function: Callable[..., Any], options: Mapping[str, Any], key: str) -> Callable[[Reply, Task], Any]:
    signature = inspect.signature(function)
    names = list(signature.parameters)
    if "solution_str" in names:
        check_arguments(function, options, key, given=_VERL_ARGUMENTS)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())

        def call_as_verl_does(reply: Reply, task: Task) -> Any:
            values = (task.row.data_source, reply.text, task.row.ground_truth, dict(task.row.extra_info))
            arguments = {n: v for n, v in zip(_VERL_ARGUMENTS, values, strict=True) if takes_any or n in names}
            return function(**arguments, **options)

        call_as_verl_does.func = function  # type: ignore[attr-defined]  # as a partial has it, for messages
        return call_as_verl_does
    if len(names) < 2 or "ground_truth" in names[:3]:
        raise UserError(f"{key}: a reward takes (reply, task) or ({', '.join(_VERL_ARGUMENTS)}), not {signature}")
    check_arguments(function, options, key, given=names[:2])
    return partial(function, **options)


def _read_result(result: Any, part: _Part) -> tuple[float, dict[str, Any]]:
    details = dict(result) if isinstance(result, Mapping) else {"score": result}
    # NumPy and torch scalars become plain numbers, which can be logged.
    details = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in details.items()}
    score: Any = details.pop("score", None)
    if not hasattr(score, "__float__") or not math.isfinite(score):
        fix = "return a finite number, or a dict with one under 'score'"
        raise UserError(f"{describe_place(part.score)} returned {result!r:.200}; {fix}")
    return float(score), details
