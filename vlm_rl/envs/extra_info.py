"""The fields of a row's `extra_info` that several envs read."""

import json
from collections.abc import Sequence

from vlm_rl.errors import BadRow
from vlm_rl.types import Task

FIRST_HELD_OUT = 1_000_000_000  # validation seeds start here


def seed_of(task: Task) -> int:
    seed = task.row.extra_info.get("seed")
    if seed is None:
        return max(task.row.index, 0) + FIRST_HELD_OUT * task.evaluation
    if not str(seed).isdecimal():
        raise BadRow(f"extra_info.seed is {seed!r:.40}: make it a whole number of at least 0")
    return int(seed)


def replies_of(task: Task) -> Sequence[str]:
    """The demonstration in `extra_info.replies`, as a list or its JSON. Empty if the row has none."""
    replies = task.row.extra_info.get("replies") or []
    try:
        replies = json.loads(replies) if isinstance(replies, str) else replies
    except ValueError:
        replies = None
    if not isinstance(replies, list | tuple) or not all(isinstance(text, str) for text in replies):
        raise BadRow("extra_info.replies is not a list of texts: give each turn's reply, in order")
    return replies
