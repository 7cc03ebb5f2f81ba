"""Files that are whole or absent, and JSON that any parser reads."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlm_rl.errors import UserError

Record = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which then takes `path`'s place. Its leading dot hides it from parquet readers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other jobs out of a folder. The system lets go when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is using {folder}: wait for it, or name another output_dir") from None
    try:
        yield
    finally:
        lock.release()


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
