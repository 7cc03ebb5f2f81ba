"""Data files as one sequence of rows, read when asked for."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate
from typing import Any

from PIL import Image

from vlm_rl.data.images import blank_image, image_size, load_image
from vlm_rl.data.layout import VERL_COLUMNS, VERL_LABEL, Layout
from vlm_rl.data.parquet import class_names
from vlm_rl.data.prefetch import WORKERS, Prefetcher
from vlm_rl.data.sources import SYNTHETIC_SCHEME, DataFile, open_files
from vlm_rl.data.template import PromptTemplate
from vlm_rl.data.videos import VideoReader
from vlm_rl.errors import BadRow, UserError
from vlm_rl.settings import DataSettings
from vlm_rl.types import Row

HASHED_WHOLE_BYTES = 2**30  # a larger set's embedded images would take too long to read at every start


class Dataset:
    """`source` is a path, folder, glob, URL, hub id or synthetic dataset, or a list. `key` names it in messages."""

    def __init__(
        self,
        source: Any,
        settings: DataSettings,
        key: str,
        videos: VideoReader | None = None,
        needs_prompt: bool = True,
    ) -> None:
        sources = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
        if not sources or not all(isinstance(one, str | os.PathLike) and one for one in sources):
            raise UserError(f"{key} is {source!r}: set it to a data file, a folder, a glob, a hub id or a list of them")
        sources = [os.fspath(one) for one in sources]
        self.key, self._needs_prompt = key, needs_prompt
        self.name = ", ".join(sources)
        self.synthetic = any(one.startswith(SYNTHETIC_SCHEME) for one in sources)
        self._settings, self._videos = settings, videos or VideoReader()
        self._template = None if settings.prompt_template is None else PromptTemplate(settings.prompt_template)
        files = [file for one in sources for file in open_files(one, key)]
        self.files = [file.name for file in files]
        self._files = [file for file in files if len(file)]
        self._starts = [0, *accumulate(map(len, self._files))]
        if not self._files:
            raise UserError(f"{key}: {self.name} has no rows: convert the data again")
        by_names: dict[tuple[str, ...], list[DataFile]] = {}
        for file in self._files:
            by_names.setdefault(tuple(file.column_names()), []).append(file)
        layouts = {names: self._layout_of(alike) for names, alike in by_names.items()}
        self._layouts = {file: layouts[tuple(file.column_names())] for file in self._files}
        self._check_images()

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def layouts(self) -> list[Layout]:
        return list(dict.fromkeys(self._layouts.values()))

    @property
    def has_video(self) -> bool:
        return any(any(file.values(layout.video)) for file, layout in self._layouts.items() if layout.video)

    def row(self, index: int, pixels: bool = True) -> Row:
        """Raises `BadRow`. Without `pixels`, the images are blank ones of the true sizes, and none is decoded."""
        file, local = self._find(index)

        def load(reference: Any) -> Image.Image:
            return load_image(reference, file.folder) if pixels else blank_image(image_size(reference, file.folder))

        load_video = partial(self._videos.read, base=file.folder, pixels=pixels)
        try:
            return self._layouts[file].row(int(index), file.row(local), load, load_video)
        except BadRow as error:
            raise type(error)(f"{self.locate(index)}: {error}") from error

    def first_unlabelled(self) -> tuple[int, Layout] | None:
        """The first row of a file in which no label was found."""
        found = zip(self._starts, self._layouts.values(), strict=False)
        return next(((start, layout) for start, layout in found if not layout.has_labels), None)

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

        def read(file: DataFile, name: str) -> list[Any]:
            return list(file.values(name)) if name in file.column_names() else [None] * len(file)

        def name_in(file: DataFile) -> str:
            """Outside verl's layout, the other columns are the row's `extra_info`."""
            is_own = dotted_name in file.column_names() or self._layouts[file].answer == "reward_model"
            return dotted_name if is_own else dotted_name.removeprefix("extra_info.")

        def of(file: DataFile) -> list[Any]:
            is_label = dotted_name == VERL_LABEL
            return self._layouts[file].labels(partial(read, file)) if is_label else read(file, name_in(file))

        if dotted_name != VERL_LABEL and not any(name_in(file) in file.column_names() for file in self._files):
            known = _listed(name for file in self._files for name in file.column_names())
            raise UserError(f"{self.key}: {self.name} has no column {dotted_name!r}: choose from {known}")
        return [value for file in self._files for value in of(file)]

    def prompt_cells(self) -> Iterator[tuple[Layout, dict[str, Any]]]:
        """Of every row, in order. No column of images is read."""
        for file, layout in self._layouts.items():
            names = layout.prompt_columns
            for _, *cells in zip(range(len(file)), *map(file.values, names), strict=True):
                yield layout, dict(zip(names, cells, strict=True))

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
        """Of the content, not of the files' names. Images that are kept by path do not count.

        The first half is of samples, and is all that older checkpoints hold. The second is of every row.
        """
        with_media = sum(file.size for file in self._files) <= HASHED_WHOLE_BYTES
        with ThreadPoolExecutor(WORKERS) as pool:
            samples = b"".join(pool.map(lambda file: file.digest(), self._files))
            rows = b"".join(pool.map(lambda file: file.digest_of_rows(with_media), self._files))
        return "".join(hashlib.sha256(half).hexdigest()[:16] for half in (samples, rows))

    def locate(self, index: int) -> str:
        """`<file> row N`, with N counted in that file."""
        file, local = self._find(index)
        return f"{file.name} row {local}"

    def _find(self, index: int) -> tuple[DataFile, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"{self.key} has no row {index}: its rows are 0 to {len(self) - 1}")
        number = bisect_right(self._starts, index) - 1
        return self._files[number], int(index) - self._starts[number]

    def _layout_of(self, files: list[DataFile]) -> Layout:
        """The `files` have the same columns."""

        def values(name: str) -> Iterator[Any]:
            return (value for one in files for value in one.values(name))

        file, first = files[0], dict[str, Any]()
        with suppress(BadRow):  # named with the other bad rows
            is_verls = "reward_model" in file.schema.names and set(file.schema.names) <= set(VERL_COLUMNS)
            first = {} if is_verls else file.row(0)
        where = f"{self.key}: {file.name}"
        classes = class_names(file.schema)
        return Layout(
            file.column_names(), first, self._settings, self._template, where, classes, values, self._needs_prompt
        )

    def _check_images(self) -> None:
        """Media that would go unseen are looked for in every row: a sample could miss them."""
        chosen, any_has_images = self._settings.image_key, any(layout.image for layout in self.layouts)
        for file, layout in self._layouts.items():
            # A text-only file may join files with images, but not one that keeps them under another name.
            if chosen and not layout.image and (not any_has_images or layout.has_usual_image_column):
                raise UserError(
                    f"{self.key}: {file.name} has no column {chosen!r}: set data.image_key to one of "
                    f"{_listed(layout.columns)} (the same in every file), or to '' if no file has an image column"
                )
            if (name := self._settings.video_key) and not any(layout.video for layout in self.layouts):
                choices = _listed(layout.columns)
                raise UserError(
                    f"{self.key}: {file.name} has no column {name!r}: set data.video_key to one of {choices}"
                )
            for name in layout.unread_media if self._settings.on_bad_row == "error" else ():
                for row, value in enumerate(file.values(name)):
                    if fault := layout.media_fault(name, value):
                        raise BadRow(f"{self.key}: {file.name} row {row}: {fault}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
