"""The slow step: read and check the images of a run of examples, and write them as one part of a split.

A part is named for everything that goes into it. So an interrupted conversion finds the parts that it can keep, and
one made with other options, other rows or other image files is never taken for them.
"""

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from PIL import Image

from vlm_rl.data.images import load_image
from vlm_rl.data.prompts import escape
from vlm_rl.data.references import read_image_bytes
from vlm_rl.data.videos import VideoReader
from vlm_rl.data.writer import FORMAT_VERSION, user_prompt, write_parquet
from vlm_rl.errors import BadRow

from .examples import GEO3K_SOURCE, Example
from .image_refs import ImageFile, ImageRef, ZipMember, digest, read_bytes

PART_ROWS = 2000
PART_BYTES = 256 * 2**20
THREADS = 8
ROWS_PER_JOB = 8  # handing a thread one row at a time costs more than a row kept by path

Batch = list[tuple[int, Example]]  # with each example's position in its split


class Part(NamedTuple):
    path: Path
    rows: int
    problems: list[str]


def batches(examples: Iterable[Example | None]) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for index, example in enumerate(examples):
        if example:
            batch.append((index, example))
            size += sum(len(image) for image in (*example.images, *(example.videos or ())) if isinstance(image, bytes))
        if len(batch) == PART_ROWS or size > PART_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def extra_info_types(keys: Iterable[str]) -> dict[str, Any]:
    return {key: {"index": int, "choices": pa.list_(pa.string())}.get(key, str) for key in keys}


class PartWriter:
    """`extract_to` is set when images are kept by path: it takes those that have no file of their own."""

    def __init__(self, split: str, workspace: Path, extract_to: Path | None, skip_bad_rows: bool) -> None:
        self.split, self.workspace, self.extract_to, self.skip_bad_rows = split, workspace, extract_to, skip_bad_rows

    def write(self, batch: Batch, advance: Callable[[int], Any]) -> Part:
        path = self.workspace / f"{self._name(batch)}.part"
        listing = path.with_suffix(".problems")  # written last, so it also says that the part is whole
        if path.exists() and listing.exists():
            problems = json.loads(listing.read_bytes())
            if self.skip_bad_rows or not problems:
                advance(len(batch))
                return Part(path, len(batch) - len(problems), problems)
        listing.unlink(missing_ok=True)
        problems = []

        def records() -> Iterator[dict[str, Any]]:
            for record in self._records(batch):
                advance(1)
                if isinstance(record, BadRow):
                    problems.append(str(record))
                else:
                    yield record

        rows = write_parquet(records(), path, extra_info_types(["index", "split", "category", *batch[0][1].extra]))
        _write_whole(listing, json.dumps(problems).encode())
        return Part(path, rows, problems)

    def _name(self, batch: Batch) -> str:
        def short(files: Any) -> Any:
            return (
                digest(files) if isinstance(files, bytes) else list(map(short, files)) if type(files) is list else files
            )

        rows = [(index, replace(one, images=short(list(one.images)), videos=short(one.videos))) for index, one in batch]
        return digest(ascii((FORMAT_VERSION, self.split, self.extract_to, rows)).encode())

    def _records(self, batch: Batch) -> Iterator[dict[str, Any] | BadRow]:
        """In order, with a few rows being read ahead."""

        def job(rows: Batch) -> list[dict[str, Any] | BadRow]:
            return [self._record(index, example) for index, example in rows]

        with ThreadPoolExecutor(THREADS) as pool:
            ahead: deque = deque()
            for start in range(0, len(batch), ROWS_PER_JOB):
                ahead.append(pool.submit(job, batch[start : start + ROWS_PER_JOB]))
                if len(ahead) > THREADS:
                    yield from ahead.popleft().result()
            for future in ahead:
                yield from future.result()

    def _record(self, index: int, example: Example) -> dict[str, Any] | BadRow:
        try:
            images = [self._stored(image) for image in example.images]
            videos = None if example.videos is None else list(map(self._stored_video, example.videos))
        except BadRow as error:
            return BadRow(f"{example.where}: {error}")
        system = escape(example.system, videos is not None)
        return ({} if videos is None else {"videos": videos}) | {
            "data_source": example.data_source,
            "prompt": [{"role": "system", "content": system}] * bool(system)
            + user_prompt(example.prompt, len(images), None if videos is None else len(videos)),
            "images": images,
            "ability": "math" if example.data_source == GEO3K_SOURCE else example.data_source,
            "reward_model": {"style": "rule", "ground_truth": example.ground_truth},
            "extra_info": {"index": index, "split": self.split, "category": example.category, **example.extra},
        }

    def _stored_video(self, video: ImageRef | list[ImageRef]) -> dict[str, Any]:
        if isinstance(video, list):
            if not video:
                raise BadRow("its video is an empty list: give at least one frame")
            return {"video": list(map(self._stored, video))}
        place = video.path if isinstance(video, ImageFile) else video if isinstance(video, str) else None
        if place and self.extract_to:
            if isinstance(video, ImageFile):
                VideoReader().read(place)
            return {"video": place}
        data = read_image_bytes(place, kind="video") if place else read_bytes(video)
        stored = {"bytes": data, "path": place}
        VideoReader().read(stored)
        if not self.extract_to:
            return stored
        _write_whole(path := self.extract_to / "videos" / digest(data), data)
        return {"video": str(path)}

    def _stored(self, image: ImageRef) -> dict[str, Any]:
        if isinstance(image, ImageFile):
            _check_file(image)
            if self.extract_to:
                return {"bytes": None, "path": image.path}
            return {"bytes": read_bytes(image), "path": os.path.basename(image.path)}
        if isinstance(image, str) and self.extract_to:
            return {"bytes": None, "path": image}
        name = image if isinstance(image, str) else image.name if isinstance(image, ZipMember) else None
        stored = {"bytes": (data := read_bytes(image)), "path": name}
        load_image(stored)
        if not self.extract_to:
            return stored
        key = digest(data)
        path = self.extract_to / key[:2] / f"{key}.{str(Image.open(BytesIO(data)).format).lower()}"
        _write_whole(path, data)
        return {"bytes": None, "path": str(path)}


@lru_cache(4096)  # a photo often has several questions
def _check_file(image: ImageFile) -> None:
    load_image(image.path)


def _write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{threading.get_ident()}")
    draft.write_bytes(data)
    draft.replace(path)
