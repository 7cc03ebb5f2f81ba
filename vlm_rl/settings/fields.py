"""Ranges and choices. A field's annotation states them, pydantic checks them, and an error names the key and fix."""

from dataclasses import is_dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError

from vlm_rl.errors import UserError

Section = TypeVar("Section")

PositiveInt = Annotated[int, Field(ge=1)]
CountOrAll = Annotated[int, Field(ge=-1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}


def one_of(*choices: str) -> GetPydanticSchema:
    """Makes a `str` a `Literal` for pydantic alone, because OmegaConf does not accept that type."""
    return GetPydanticSchema(lambda _, schema_of: schema_of(Literal[choices]))


def one_of_or_target(*choices: str) -> Any:
    description = f"{', '.join(choices)}, or name your own as FILE.py:NAME"
    return Field(pattern=f"^({'|'.join(choices)})$|[.:]", description=description)


def validated(kind: type[Section], values: Any, prefix: str = "") -> Section:
    """A section of the settings, from a mapping or an instance. `prefix` leads its keys in an error."""
    annotation: Any = kind
    try:
        return _adapter(annotation).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
    for name in fault["loc"]:
        if is_dataclass(annotation):
            annotation = get_type_hints(annotation, include_extras=True)[str(name)]
        else:  # an item of a list
            annotation = get_args(annotation)[0]
    problem = f"is not valid: {fault['msg'].lower()}"
    if choices := choices_text(annotation):
        problem = f"is unknown: choose one of {choices}"
    elif bounds := range_text(annotation):
        problem = f"is out of range: set it to a number {bounds}"
    raise UserError(f"{prefix}{'.'.join(map(str, fault['loc']))}={fault['input']} {problem}")


def choices_text(annotation: Any) -> str:
    schema = _json_schema(annotation)
    return ", ".join(schema.get("enum", [])) or schema.get("const") or schema.get("description", "")


def range_text(annotation: Any) -> str:
    schema = _json_schema(annotation)
    if "minimum" in schema and "maximum" in schema:
        return f"from {schema['minimum']} to {schema['maximum']}"
    return " and ".join(f"{words} {schema[bound]}" for bound, words in _BOUNDS.items() if bound in schema)


def _json_schema(annotation: Any) -> dict[str, Any]:
    schema = TypeAdapter(annotation).json_schema()
    return schema.get("anyOf", [schema])[0]  # the other member of a union is None


@cache
def _adapter(kind: Any) -> TypeAdapter:
    # A config is refused for a dataclass itself, but it reaches the dataclasses inside another type.
    return TypeAdapter(kind | None, config=ConfigDict(allow_inf_nan=False, revalidate_instances="always"))
