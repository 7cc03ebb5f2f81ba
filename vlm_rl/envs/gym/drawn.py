"""Synthetic rows for games. Each holds only the seed that the env is reset with."""

from collections.abc import Iterator

from vlm_rl.envs.drawing import Record, drawn_set, record
from vlm_rl.errors import BadRow
from vlm_rl.types import Task

FIRST_HELD_OUT = 1_000_000_000


def _scene(split: str, scene: int) -> Iterator[Record]:
    yield record("gym", [], "Play this game.", "", "", seed=scene + FIRST_HELD_OUT * (split != "train"))


draw = drawn_set(_scene)


def seed_of(task: Task) -> int:
    seed = task.row.extra_info.get("seed")
    if seed is None:
        return max(task.row.index, 0) + FIRST_HELD_OUT * task.evaluation
    if not str(seed).isdecimal():
        raise BadRow(f"extra_info.seed is {seed!r:.40}: make it a whole number of at least 0")
    return int(seed)
