"""Episodes as parquet rows, with one schema for training, evaluation and controls."""

import io
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from tempfile import SpooledTemporaryFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlm_rl.tracking.files import Record, plain, to_json
from vlm_rl.tracking.metrics import PART_PREFIX, images_seen, info_numbers, is_scripted, reward_of
from vlm_rl.tracking.provenance import RUN_FORMAT
from vlm_rl.types import Episode, Group, PromptFrames, TurnAdvantages
from vlm_rl.utils.disk import replacing
from vlm_rl.utils.secrets import without_known_secrets

THUMBNAIL_SIDE = 256
FRAME_SIDE = 160

_TOKENS, _TEXTS = pa.list_(pa.int32()), pa.list_(pa.string())
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "slot": pa.int64(),
        "index": pa.int64(),
        "sample": pa.int64(),
        "env": pa.string(),
        "category": pa.string(),
        "stage": pa.int64(),
        "prompt": pa.string(),
        "ground_truth": pa.string(),
        "reply": pa.string(),
        "reward": pa.float64(),
        "reward_parts": pa.string(),
        "advantage": pa.float64(),
        "info": pa.string(),
        "stop_reason": pa.string(),
        "scripted": pa.bool_(),
        "policy_version": pa.int64(),
        "prompt_token_ids": _TOKENS,
        "reply_token_ids": _TOKENS,
        "logprobs": pa.list_(pa.float32()),
        "image_digests": _TEXTS,
        "images_from": pa.int64(),
        "turn_observations": _TEXTS,
        "turn_observation_token_ids": pa.list_(_TOKENS),
        "turn_image_digests": pa.list_(_TEXTS),
        "turn_dropped_tokens": pa.list_(pa.int32()),
        "turn_context_images": pa.list_(pa.int32()),
        "turn_replies": _TEXTS,
        "turn_lengths": pa.list_(pa.int32()),
        "turn_rewards": pa.list_(pa.float64()),
        "turn_advantages": pa.list_(pa.float64()),
    },
    metadata={"vlm_rl_format": str(RUN_FORMAT)},
)


class EpisodeTable:
    """Rows on their way to one file. They wait compressed, since an evaluation may have a great many."""

    def __init__(self) -> None:
        self._chunks: list[pa.Buffer] = []

    def add(self, rows: Sequence[Record]) -> None:
        stream = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), stream, compression="zstd")
        self._chunks.append(stream.getvalue())

    def read(self, columns: list[str]) -> Iterator[Record]:
        for chunk in self._chunks:
            yield from pq.ParquetFile(pa.BufferReader(chunk)).read(columns).to_pylist()

    def write(self, path: Path, step: int) -> None:
        with replacing(path) as partial, pq.ParquetWriter(partial, SCHEMA, compression="zstd") as writer:
            for chunk in self._chunks:
                table = pq.ParquetFile(pa.BufferReader(chunk)).read()
                writer.write_table(table.set_column(0, "step", pa.repeat(step, len(table))))


class Thumbnails(Mapping[str, bytes]):
    """JPEGs by digest. They wait in a temporary file until it is known which rows are worth showing."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(1 << 24)  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, jpegs: Mapping[str, bytes]) -> None:
        for digest in jpegs.keys() - self._places.keys():
            self._places[digest] = self._file.seek(0, io.SEEK_END), self._file.write(jpegs[digest])

    def __getitem__(self, digest: str) -> bytes:
        start, size = self._places[digest]
        self._file.seek(start)
        return self._file.read(size)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def step_file(folder: Path, step: int, *labels: str) -> Path:
    """Padded with zeros, because readers take a folder's files in the order of their names."""
    return folder / ("_".join([f"step_{step:08d}", *labels]) + ".parquet")


def step_files(folder: Path) -> Iterator[tuple[int, Path]]:
    for path in sorted(folder.glob("step_" + "[0-9]" * 8 + "*.parquet")):
        yield int(path.stem.split("_")[1]), path


def step_parts(path: Path) -> list[Path]:
    """The files that hold what `path` names, in order: itself, and those that other ranks wrote beside it."""
    parts = [path] if path.exists() else []
    return parts + sorted(path.parent.glob(f"{path.stem}_slot_*.parquet"))


def read_step(path: Path, columns: list[str]) -> list[Record]:
    return [row for part in step_parts(path) for row in pq.ParquetFile(part).read(columns).to_pylist()]


def category_of(group: Group, field: str = "category") -> str | None:
    category = plain(group.task.row.extra_info.get(field))
    return None if category in (None, "") else str(category)


def episode_rows(group: Group, slot: int, advantages: Sequence[TurnAdvantages] = ()) -> list[Record]:
    task = group.task
    shared = {
        "slot": slot,
        "index": task.row.index,
        "env": task.env,
        "category": category_of(group),
        "stage": task.stage.index,
        "prompt": plain(group.prompt_text),
        "ground_truth": to_json(task.row.ground_truth),
        "prompt_token_ids": group.prompt.token_ids,
        "image_digests": [image.digest for image in group.prompt.images],
    }
    return [
        shared
        | {"sample": sample, "turn_context_images": episode.context_images(group.prompt)}
        | _episode_columns(episode)
        | _advantage_columns(episode, of_turns)
        for sample, (episode, of_turns) in enumerate(zip_longest(group.episodes, advantages))
    ]


def _advantage_columns(episode: Episode, of_turns: TurnAdvantages | None) -> Record:
    of_turns = plain(of_turns or [None] * len(episode.turns))
    pairs = zip(episode.turns, of_turns, strict=True)
    of_tokens = [advantage for turn, advantage in pairs if advantage is not None for _ in turn.reply.token_ids]
    return {"advantage": fmean(of_tokens) if of_tokens else None, "turn_advantages": of_turns}


def _episode_columns(episode: Episode) -> Record:
    turns = episode.turns
    replies = [plain(turn.reply.text) for turn in turns]
    numbers = info_numbers(episode)
    parts = {key.removeprefix(PART_PREFIX): value for key, value in numbers.items() if key.startswith(PART_PREFIX)}
    return {
        "reply": "\n".join(replies),
        "reward": reward_of(episode),
        "reward_parts": to_json(parts),
        "info": to_json(without_known_secrets(plain(episode.info))),
        "stop_reason": episode.stop_reason,
        "scripted": is_scripted(episode),
        "policy_version": episode.policy_version,
        "reply_token_ids": episode.reply_token_ids,
        "logprobs": episode.logprobs,
        "turn_observations": [plain(turn.observation_text) for turn in turns],
        "turn_observation_token_ids": [turn.observation.token_ids for turn in turns],
        "turn_image_digests": [[image.digest for image in turn.observation.images] for turn in turns],
        "turn_dropped_tokens": [turn.dropped.tokens for turn in turns],
        "turn_replies": replies,
        "turn_lengths": [len(turn.reply.token_ids) for turn in turns],
        "turn_rewards": [plain(turn.reward) for turn in turns],
    }


def thumbnails_of(groups: Iterable[Group]) -> dict[str, bytes]:
    """Small JPEGs, by digest, of every image that the model saw. An env's crops exist nowhere else."""
    images = {image.digest: image for group in groups for image in images_seen(group)}
    thumbnails = {}
    for digest, image in images.items():
        small, jpeg = image.image.convert("RGB"), io.BytesIO()
        small.thumbnail((FRAME_SIDE if isinstance(image, PromptFrames) else THUMBNAIL_SIDE,) * 2)
        if others := image.others if isinstance(image, PromptFrames) else ():  # frames of one block, side by side
            small = Image.fromarray(np.hstack([np.asarray(frame.resize(small.size)) for frame in (small, *others)]))
        small.save(jpeg, "JPEG")
        thumbnails[digest] = jpeg.getvalue()
    return thumbnails


def thumbnail_file(run_folder: Path, digest: str) -> Path:
    return run_folder / "thumbnails" / f"{digest}.jpg"


def write_thumbnails(run_folder: Path, thumbnails: Mapping[str, bytes]) -> None:
    for digest, jpeg in thumbnails.items():
        if not (path := thumbnail_file(run_folder, digest)).exists():
            with replacing(path, shared=True) as partial:
                partial.write_bytes(jpeg)
