"""Synthetic rows for games. Each holds only the seed that the env is reset with."""

from collections.abc import Iterator

from vlm_rl.envs.drawing import Record, drawn_set, record
from vlm_rl.envs.extra_info import FIRST_HELD_OUT


def _scene(split: str, scene: int) -> Iterator[Record]:
    yield record("gym", [], "Play this game.", "", "", seed=scene + FIRST_HELD_OUT * (split != "train"))


draw = drawn_set(_scene)
