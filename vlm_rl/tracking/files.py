"""JSON that any parser reads, and logs of it that survive a crash."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlm_rl.utils.disk import replacing

Record = dict[str, Any]

_MAX_DEPTH = 64


def plain(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """`value` in JSON's own types. A number that no float holds becomes None, and what has no JSON form, text."""
    if hasattr(value, "tolist") and not isinstance(value, type):  # numpy and torch
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple) and (id(value) in _within or len(_within) > _MAX_DEPTH):
        return "..."
    if isinstance(value, Mapping):
        return {_text(key): plain(item, (*_within, id(value))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, (*_within, id(value))) for item in value]
    if isinstance(value, int | float):
        return value if abs(value) <= sys.float_info.max else None
    return None if value is None else _text(value)


def _text(value: Any) -> str:
    try:
        return str(value).encode(errors="replace").decode()  # UTF-8 cannot hold half a surrogate pair
    except Exception:  # a user's own `__str__`
        return f"<{type(value).__name__}>"


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(to_json(value, indent=2) + "\n")


def read_records(path: Path) -> list[Record]:
    """The objects of a JSON Lines log, without any line that a crash tore."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def write_records(path: Path, records: Iterable[Record]) -> None:
    with replacing(path) as partial:
        partial.write_text("".join(to_json(record) + "\n" for record in records))


def append_record(path: Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(to_json(record) + "\n")
