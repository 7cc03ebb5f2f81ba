"""JSON that any parser reads, and logs of it that survive a crash."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlm_rl.utils.disk import replacing

Record = dict[str, Any]


def plain(value: Any) -> Any:
    """`value` in JSON's own types. NaN and infinity become None, and what has no JSON form becomes text."""
    if hasattr(value, "tolist"):  # numpy and torch
        value = value.tolist()
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    return str(value).encode(errors="replace").decode()  # UTF-8 cannot hold half a surrogate pair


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
