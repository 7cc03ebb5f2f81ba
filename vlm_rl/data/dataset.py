"""Parquet files as one sequence of rows, read when asked for."""

import hashlib
import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
from PIL import Image

from vlm_rl.data.images import image_size, load_image
from vlm_rl.data.parquet import ParquetFile
from vlm_rl.data.prefetch import WORKERS, Prefetcher
from vlm_rl.data.prompts import build_messages
from vlm_rl.data.sources import DRAWN, find_files
from vlm_rl.errors import BadRow, UserError
from vlm_rl.settings import DataSettings
from vlm_rl.types import Row

_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)s?(_?(url|path|file|bytes)s?)?", re.IGNORECASE)


class Dataset:
    """`source` is a path, folder, glob, fsspec URL or drawn set, or a list of them. `key` names it in messages."""

    def __init__(self, source: Any, settings: DataSettings, key: str) -> None:
        sources = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
        if not sources or not all(isinstance(one, str | os.PathLike) and one for one in sources):
            raise UserError(f"{key} is {source!r}: set it to a parquet file, a folder, a glob or a list of them")
        sources = [os.fspath(one) for one in sources]
        self.key = key
        self.name = ", ".join(sources)
        self.synthetic = any(one.startswith(DRAWN) for one in sources)
        self._settings = settings
        columns = [settings.prompt_key, settings.image_key, "data_source", "reward_model", "extra_info"]
        found = [file for one in sources for file in find_files(one, key)]
        with ThreadPoolExecutor(WORKERS) as pool:
            files = list(pool.map(lambda file: ParquetFile(file[0], file[1], list(dict.fromkeys(columns))), found))
        self.files = [file.name for file in files]
        self._files = [file for file in files if len(file)]
        self._starts = [0, *accumulate(map(len, self._files))]
        if not self._files:
            raise UserError(f"{key}: {self.name} has no rows: convert the data again")
        self._check_columns()

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, index: int, pixels: bool = True) -> Row:
        """Raises `BadRow`. Without `pixels`, the images are blank ones of the true sizes, and none is decoded."""
        file, local = self._find(index)

        def load(reference: Any) -> Image.Image:
            return load_image(reference, file.folder) if pixels else _blank(image_size(reference, file.folder))

        try:
            record = file.row(local)
            return Row(
                int(index),
                build_messages(record[self._settings.prompt_key], record.get(self._settings.image_key), load),
                _mapping(record, "reward_model").get("ground_truth"),
                source_name(record.get("data_source")),
                _mapping(record, "extra_info"),
            )
        except BadRow as error:
            raise type(error)(f"{self.locate(index)}: {error}") from error

    def row_or_fault(self, index: int, pixels: bool = True) -> Row | BadRow:
        try:
            return self.row(index, pixels)
        except BadRow as error:
            return error

    def rows(self, indexes: Sequence[int], pixels: bool = True) -> Iterator[Row | BadRow]:
        """Each row, or its error, in order. A few are loaded at a time, in threads."""
        with closing(Prefetcher(partial(self.row_or_fault, pixels=pixels))) as loader:
            for start in range(0, len(indexes), WORKERS):
                yield from loader.take(indexes[start : start + WORKERS])

    def column(self, dotted_name: str) -> list[Any]:
        """Every row's value, such as `extra_info.country`; None for the rows of a file without that column."""
        if not any(dotted_name in file.column_names() for file in self._files):
            known = _listed(name for file in self._files for name in file.column_names())
            raise UserError(f"{self.key}: {self.name} has no column {dotted_name!r}: choose from {known}")
        values: list[Any] = []
        for file in self._files:
            if dotted_name not in file.column_names():
                values += [None] * len(file)
                continue
            for array in file.column(dotted_name):
                if pa.types.is_nested(array.type) or pa.types.is_null(array.type):
                    values += array.to_pylist()
                else:  # equal values share one object
                    encoded = array.dictionary_encode()
                    distinct = [*encoded.dictionary.to_pylist(), None]
                    values += [distinct[code] for code in encoded.indices.cast(pa.int64()).fill_null(-1).to_pylist()]
        return values

    def spread(self, count: int) -> Sequence[int]:
        """`count` evenly spread indexes, from the first row to the last; every index if `count` is -1."""
        if count < 0 or count >= len(self):
            return range(len(self))
        spacing = (len(self) - 1) / max(count - 1, 1)
        indexes = []
        for step in range(count):
            index = round(step * spacing)
            file, local = self._find(index)
            offset = local - file.group_starts[bisect_right(file.group_starts, local) - 1]
            # Reading a row means reading its row group up to it, so where that is near, take the group's first.
            near = offset + 1 < spacing and step < count - 1
            indexes.append(index - offset if near else index)
        return indexes

    def fingerprint(self) -> str:
        """Of the files' sizes and of samples of their bytes, not of their names. Images kept by path do not count."""
        with ThreadPoolExecutor(WORKERS) as pool:
            return hashlib.sha256(b"".join(pool.map(ParquetFile.digest, self._files))).hexdigest()[:16]

    def locate(self, index: int) -> str:
        """`<file> row N`, with N counted in that file."""
        file, local = self._find(index)
        return f"{file.name} row {local}"

    def _find(self, index: int) -> tuple[ParquetFile, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"{self.key} has no row {index}: its rows are 0 to {len(self) - 1}")
        number = bisect_right(self._starts, index) - 1
        return self._files[number], int(index) - self._starts[number]

    def _check_columns(self) -> None:
        prompt_key, image_key = self._settings.prompt_key, self._settings.image_key
        any_has_images = any(image_key in file.schema.names for file in self._files)
        for file in self._files:
            names = file.schema.names
            if prompt_key not in names:
                raise UserError(
                    f"{self.key}: {file.name} has no column {prompt_key!r}: set data.prompt_key to one of "
                    f"{_listed(names)}, or convert the file with vlm_rl.data_prep.table"
                )
            # A text-only file may join files with images, but not one that keeps them under another name.
            text_only = any_has_images and not any(map(_IMAGE_COLUMN.fullmatch, names))
            if image_key and image_key not in names and not text_only:
                raise UserError(
                    f"{self.key}: {file.name} has no column {image_key!r}: set data.image_key to one of "
                    f"{_listed(names)} (the same in every file), or to '' if no file has an image column"
                )


def source_name(value: Any) -> str:
    """A `data_source` value as text."""
    return "" if value is None else str(value)


@lru_cache(maxsize=4)  # a camera's photos share their size
def _blank(size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size, None)  # with no colour to fill in, it takes no memory until it is read


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _mapping(record: dict[str, Any], column: str) -> dict[str, Any]:
    value = record.get(column) or {}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise BadRow(f"{column} is {record[column]!r:.60}: make it a struct or a JSON object")
    return value
