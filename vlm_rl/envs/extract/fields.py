"""Counting and matching the fields of two JSON objects."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from scipy.optimize import linear_sum_assignment

from vlm_rl.envs.extract.parser import Pairs
from vlm_rl.envs.extract.values import are_same, plain

Compare = Callable[[str, str], float]
Path = tuple[str, ...]


class _Guesses(tuple[Any, ...]):
    """The different values of a repeated key. They all count as fields, and none can be right."""


def fields_of(value: Any) -> Any:
    """The value with plain keys, text for every field, and no empty parts. None if nothing is left."""
    if isinstance(value, dict | Pairs):
        by_key = defaultdict(list)
        for key, item in value.items() if isinstance(value, dict) else value:
            by_key[plain(key)].append(fields_of(item))
        merged = {key: own[0] if own.count(own[0]) == len(own) else _Guesses(own) for key, own in by_key.items()}
        return {key: item for key, item in merged.items() if item is not None} or None
    if isinstance(value, list):
        return [item for item in map(fields_of, value) if item is not None] or None
    text = value if isinstance(value, str) else str(value)
    return text if value is not None and text.strip() else None


def f1(given: Any, truth: Any, compare: Compare = are_same) -> float:
    """Both come from `fields_of`."""
    total = _count(given) + _count(truth)
    return 2 * _matched(given, truth, compare) / total if total else 1.0


def paths_in(truth: dict[str, Any]) -> Iterator[Path]:
    """The path of each field, empty or not. A list is one field here."""
    for key, value in truth.items():
        yield from ((key, *rest) for rest in (paths_in(value) if isinstance(value, dict) and value else [()]))


def is_right(given: Any, truth: Any, path: Path) -> bool:
    for key in map(plain, path):
        if isinstance(given, list) and len(given) == 1:
            [given] = given
        if not isinstance(given, dict | None):
            return False
        given, truth = (given or {}).get(key), (truth or {}).get(key)
    return f1(given, truth) == 1


def _count(value: Any) -> int:
    if isinstance(value, dict | list | _Guesses):
        return sum(map(_count, value.values() if isinstance(value, dict) else value))
    return value is not None


def _matched(given: Any, truth: Any, compare: Compare) -> float:
    if given is None or isinstance(given, _Guesses):
        return 0
    if isinstance(truth, list):
        items = given if isinstance(given, list) else [given]  # Donut writes a list of one item as that item
        scores = [[_matched(item, wanted, compare) for wanted in truth] for item in items]
        rows, columns = linear_sum_assignment(scores, maximize=True)
        return sum(scores[row][column] for row, column in zip(rows, columns, strict=True))
    if isinstance(given, list):
        return _matched(given[0], truth, compare) if len(given) == 1 else 0
    if isinstance(given, dict) and isinstance(truth, dict):
        return sum(_matched(given.get(key), wanted, compare) for key, wanted in truth.items())
    return compare(given, truth) if isinstance(given, str) and isinstance(truth, str) else 0
