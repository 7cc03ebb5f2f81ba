"""Checks by tables of keys, in place of annotations."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from vlm_rl.errors import UserError

_RANGES: dict[str, Callable[[float], bool]] = {
    "at least -1": lambda value: value >= -1,
    "at least 0": lambda value: value >= 0,
    "at least 1": lambda value: value >= 1,
    "at least 2": lambda value: value >= 2,
    "above 0": lambda value: value > 0,
    "above 0 and at most 1": lambda value: 0 < value <= 1,
    "from 0 to 1": lambda value: 0 <= value <= 1,
}


def check_choices(settings: object, choices: Mapping[str, Sequence[str]], prefix: str = "") -> None:
    """`choices` holds the values that each key may have. A key that is None passes."""
    for key, allowed in choices.items():
        if (value := attrgetter(key)(settings)) not in (None, *allowed):
            raise UserError(f"{prefix}{key}={value} is unknown: choose one of {', '.join(allowed)}")


def check_ranges(settings: object, ranges: Mapping[str, str], prefix: str = "") -> None:
    """`ranges` holds the keys, between spaces, that must lie in each range. A key that is None passes."""
    for allowed, keys in ranges.items():
        for key in keys.split():
            value = attrgetter(key)(settings)
            if value is not None and not (math.isfinite(value) and _RANGES[allowed](value)):
                raise UserError(f"{prefix}{key}={value} is out of range: set it to a number {allowed}")
