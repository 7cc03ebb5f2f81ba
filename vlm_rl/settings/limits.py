"""Ranges and choices. A field's annotation states them, and attrs' validators check them."""

import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, get_args

from attrs import validators

from vlm_rl.errors import UserError


@dataclass(frozen=True, eq=False)
class Limit:
    validator: Any
    advice: str


def one_of(*choices: str) -> Limit:
    """In place of `Literal`, which OmegaConf does not take."""
    return Limit(validators.in_(choices), f"is unknown: choose one of {', '.join(choices)}")


def one_of_or_target(*choices: str) -> Limit:
    advice = f"is unknown: choose one of {', '.join(choices)}, or name your own as FILE.py:NAME"
    return Limit(validators.matches_re("|".join((*choices, r".*[.:].*"))), advice)


def is_target(choice: str) -> bool:
    return "." in choice or ":" in choice


def at_least(least: float) -> Limit:
    return _number(f"at least {least}", validators.ge(least))


def above(bound: float) -> Limit:
    return _number(f"above {bound}", validators.gt(bound))


def _number(words: str, *bounds: Any) -> Limit:
    return Limit(validators.and_(validators.lt(math.inf), *bounds), f"is out of range: set it to a number {words}")


PositiveInt = Annotated[int, at_least(1)]
NonNegativeInt = Annotated[int, at_least(0)]
CountOrAll = Annotated[int, at_least(-1)]
PositiveFloat = Annotated[float, above(0)]
NonNegativeFloat = Annotated[float, at_least(0)]
Fraction = Annotated[float, _number("from 0 to 1", validators.ge(0), validators.le(1))]
PositiveFraction = Annotated[float, _number("above 0 and at most 1", validators.gt(0), validators.le(1))]


def check_limits(section: Any, prefix: str = "") -> None:
    """Of its fields, and those of the sections inside it."""
    for field in fields(section):
        key, value, members = prefix + field.name, getattr(section, field.name), get_args(field.type)
        if is_dataclass(value):
            check_limits(value, f"{key}.")
        elif value is not None or type(None) not in members:
            for limit in (limit for kind in (field.type, *members) for limit in getattr(kind, "__metadata__", ())):
                try:
                    limit.validator(section, field, value)
                except (ValueError, TypeError):
                    raise UserError(f"{key}={value} {limit.advice}") from None
