"""Ranges and choices. A field's annotation states them, and pydantic checks them."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Annotated, Any, cast, get_args

from pydantic import ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from vlm_rl.errors import UserError

Fraction = Annotated[float, Field(ge=0, le=1)]
CountOrAll = Annotated[int, Field(ge=-1)]

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


def one_of(*choices: str) -> GetPydanticSchema:
    """In place of `Literal`, which OmegaConf does not take."""
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(choices)))


def check_limits(section: Any, prefix: str = "") -> None:
    """Of its fields, and those of the sections inside it."""
    kind: Any = type(section)
    validators = _validators(kind)
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if is_dataclass(value):
            check_limits(value, f"{key}.")
        elif field.name in validators:
            try:
                validators[field.name].validate_python(value)
            except ValidationError:
                raise UserError(f"{key}={value} {_advice(validators[field.name])}") from None


@cache
def _validators(section: Any) -> dict[str, TypeAdapter]:
    return {
        field.name: TypeAdapter(cast(Any, field.type), config=ConfigDict(allow_inf_nan=False))
        for field in fields(section)
        if any(hasattr(kind, "__metadata__") for kind in (field.type, *get_args(field.type)))
    }


def _advice(validator: TypeAdapter) -> str:
    schema = validator.json_schema()
    limits = schema.get("anyOf", [schema])[0]
    if "enum" in limits:
        return f"is unknown: choose one of {', '.join(limits['enum'])}"
    if "minimum" in limits and "maximum" in limits:
        return f"is out of range: set it to a number from {limits['minimum']} to {limits['maximum']}"
    if limits["type"] == "integer" and "exclusiveMinimum" in limits:
        limits = {"minimum": limits["exclusiveMinimum"] + 1}
    bounds = [f"{words} {limits[key]}" for key, words in _BOUNDS.items() if key in limits]
    return f"is out of range: set it to a number {' and '.join(bounds)}"
