"""From `data.train` or `data.val` to the files that it names."""

import hashlib
import importlib
import logging
import re
from pathlib import Path

import PIL
from filelock import FileLock
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from vlm_rl.data.writer import write_parquet
from vlm_rl.errors import UserError
from vlm_rl.utils.paths import cache_folder

DRAWN = "drawn://"

_PACKAGE = Path(__file__).resolve().parent.parent
log = logging.getLogger(__name__)


def find_files(source: str, key: str) -> list[tuple[AbstractFileSystem, str]]:
    """The files of one path, folder, glob, fsspec URL or drawn set, sorted by path."""
    location = str(_drawn_file(source, key)) if source.startswith(DRAWN) else source
    try:
        filesystem, path = url_to_fs(location)
        if filesystem.isfile(path):
            return [(filesystem, path)]
        matches = [path] if filesystem.isdir(path) else sorted(filesystem.glob(path))
        paths = [file for match in matches for file in _inside(filesystem, match)]
        if not matches and not re.search(r"[*?\[]", path):
            filesystem.info(path)  # the tests above hide the reason, such as missing credentials
    except FileNotFoundError:
        paths = []
    except Exception as error:  # each fsspec backend has its own errors
        raise UserError(f"{key}: cannot open {source} ({error}): check the address and credentials") from error
    if not paths:
        raise UserError(f"{key}: there is no parquet file at {source}: give a parquet file, a folder or a glob")
    splits = {match[1] for file in paths if (match := re.search(r"/(train|val|test)[^/]*$", file))}
    if len(splits) > 1:
        log.warning(f"{key}: {source} holds {' and '.join(sorted(splits))} files, and all are used")
    return [(filesystem, file) for file in paths]


def _inside(filesystem: AbstractFileSystem, path: str) -> list[str]:
    if not filesystem.isdir(path):
        return [] if path.rpartition("/")[2].startswith((".", "_")) else [path]
    return sorted(
        file
        for file in filesystem.find(path)
        if file.lower().endswith((".parquet", ".pq")) and not re.search(r"(^|/)[._]", file.removeprefix(path))
    )


def _drawn_file(source: str, key: str) -> Path:
    match = re.fullmatch(DRAWN + r"(\w+)/(\w+)\?rows=([1-9]\d*)", source)
    if match is None:
        raise UserError(f"{key}: {source} is not understood: write {DRAWN}<env>/<split>?rows=<number>")
    name, split, rows = match.groups()
    path = cache_folder() / "drawn" / f"{name}-{split}-{rows}-{_code_digest()}.parquet"
    if path.exists():
        return path
    module_name = f"vlm_rl.envs.{name}.drawn"
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        known = ", ".join(sorted(file.parent.name for file in _PACKAGE.glob("envs/*/drawn.py")))
        raise UserError(f"{key}: there is no drawn set called {name!r}: choose from {known}") from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent.with_name("drawn.lock")):  # another rank or job may be reading it by now
            if not path.exists():
                log.info(f"Drawing {rows} synthetic rows into {path}")
                write_parquet(module.draw(split, int(rows)), path)
    except OSError as error:
        raise UserError(f"{key}: cannot write {path} ({error}): set VLM_RL_CACHE to a writable folder") from error
    return path


def _code_digest() -> str:
    """Of all that may shape a drawn set. Envs share drawing code, so every env counts."""
    digest = hashlib.sha256(PIL.__version__.encode())
    files = [*_PACKAGE.glob("envs/**/*"), *_PACKAGE.glob("data/*.py"), *_PACKAGE.glob("utils/seeds.py")]
    for file in sorted(files):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
