"""Files that are whole or absent, and folders that one job holds."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_rl.errors import UserError


@contextmanager
def replacing(path: Path, shared: bool = False) -> Iterator[Path]:
    """A path to write to, which then takes `path`'s place. Its leading dot hides it from parquet readers.

    Its name is fixed, so that the next write clears what a kill has left, unless `path` is `shared` between jobs.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = f".{os.urandom(4).hex()}" if shared else ""
    partial = path.with_name(f".{path.name}{writer}.partial")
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


def checksum(path: Path) -> int:
    """CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other jobs out of a folder. The system lets go when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0.5)  # `is_locked` takes it for a moment
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is using {folder}: wait for it, or name another output_dir") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Whether a job holds the folder. False if that cannot be told, as on a read-only disk."""
    if not (folder / ".lock").exists():
        return False
    try:
        with FileLock(folder / ".lock", blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)
