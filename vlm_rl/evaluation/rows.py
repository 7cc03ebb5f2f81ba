"""The rows of a logged evaluation: which are the same in another, which share an image, and which are worth showing."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from heapq import nlargest
from itertools import chain, groupby, islice, zip_longest
from statistics import fmean

from scipy.cluster.hierarchy import DisjointSet

from vlm_rl.tracking.files import Record
from vlm_rl.types import FRAME_PREFIX

ROW_COLUMNS = ["index", "prompt", "ground_truth", "image_digests", "reward"]
SHOWN_ROWS = 200
FARTHEST_MISSES = 20

Clusters = Mapping[int, int]  # from a row to the first of those that it is resampled with


def row_keys(episodes: Iterable[Record]) -> dict[Hashable, int]:
    """Each row's number, by its content: in other data, the same number is another row."""
    content = {e["index"]: (e["prompt"], e["ground_truth"], tuple(e["image_digests"] or ())) for e in episodes}
    keys, copies = dict[Hashable, int](), Counter[Hashable]()
    for index in sorted(content):
        keys[content[index], copies[content[index]]] = index
        copies[content[index]] += 1
    return keys


def same_rows(these: Iterable[Record], those: Iterable[Record]) -> dict[int, int]:
    """From a row's number in `these` to its number in `those`."""
    theirs = row_keys(those)
    return {index: theirs[key] for key, index in row_keys(these).items() if key in theirs}


def renumbered(episodes: Iterable[Record], numbers: Mapping[int, int]) -> list[Record]:
    return [episode | {"index": numbers[episode["index"]]} for episode in episodes if episode["index"] in numbers]


def clusters_of(images: Mapping[int, Sequence[Hashable]]) -> Clusters:
    """Rows that share an image are one cluster. An image that every row has, such as a legend, joins none."""
    rows_with = defaultdict(list)
    for index, own in images.items():
        # A clip counts whole: a frame alone, such as a black one, makes no two clips alike.
        runs = groupby(own, lambda digest: str(digest).startswith(FRAME_PREFIX))
        for image in {one for is_clip, run in runs for one in ([tuple(run)] if is_clip else run)}:
            rows_with[image].append(index)
    joined = DisjointSet(images)
    for first, *others in rows_with.values():
        for other in others if len(others) + 1 < len(images) else ():
            joined.merge(first, other)
    return {index: first for rows in joined.subsets() for first in [min(rows)] for index in rows}


def in_clusters(rows: Iterable[int], clusters: Clusters) -> list[int]:
    """Each row's cluster. One that is not listed is its own."""
    return [clusters.get(row, row) for row in rows]


def mean_rewards(episodes: Iterable[Record]) -> dict[int, float | None]:
    """None for a row whose episodes all failed."""
    rewards: dict[int, list[float]] = defaultdict(list)
    for episode in episodes:
        rewards[episode["index"]] += [] if episode["reward"] is None else [episode["reward"]]
    return {index: fmean(own) if own else None for index, own in rewards.items()}


def changes(episodes: Sequence[Record], baseline: Sequence[Record]) -> dict[int, float]:
    """In mean reward, on the rows that both scored."""
    before = mean_rewards(renumbered(baseline, same_rows(baseline, episodes)))
    pairs = ((index, now, before.get(index)) for index, now in mean_rewards(episodes).items())
    return {index: now - then for index, now, then in pairs if now is not None and then is not None}


def farthest_misses(episodes: Sequence[Record]) -> list[int]:
    """Return the places in `episodes` of the guesses that lie farthest from the truth."""
    infos = ((place, json.loads(one["info"])) for place, one in enumerate(episodes) if "_guess_position" in one["info"])
    km = {
        place: info["distance_km"] for place, info in infos if info.get("_guess_position") and info.get("distance_km")
    }
    return nlargest(FARTHEST_MISSES, km, key=km.__getitem__)


def rows_to_show(episodes: Sequence[Record], baseline: Sequence[Record], count: int = SHOWN_ROWS) -> list[int]:
    """The worst, the most fallen, the most risen and the best, in turns."""
    rewards, change = mean_rewards(episodes), changes(episodes, baseline)
    # Equal rows are taken from all over the set, which may be sorted by label.
    rows = sorted(rewards, key=lambda index: index * 0.6180339887 % 1)
    worst = sorted(rows, key=lambda index: (rewards[index] is not None, rewards[index] or 0))
    fallen = sorted((index for index in rows if change.get(index, 0) < 0), key=change.__getitem__)
    risen = sorted((index for index in rows if change.get(index, 0) > 0), key=change.__getitem__, reverse=True)
    in_turns = chain.from_iterable(zip_longest(worst, fallen, risen, reversed(worst)))
    return list(islice(dict.fromkeys(index for index in in_turns if index is not None), count))
