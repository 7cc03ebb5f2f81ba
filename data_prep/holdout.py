"""Choosing validation rows, so that what belongs together stays on one side."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable

from vlm_rl.errors import UserError
from vlm_rl.utils.seeds import derive_seed

from .examples import Example


def hold_out(
    examples: Iterable[Example | None], fraction: float, seed: int, ties: Callable[[Example], list[str]]
) -> list[bool]:
    """Whether each row is for validation. Rows that share a tie, directly or through others, go together."""
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    keys = array("q")
    for example in examples:
        # The hash is also the group's place in the draw, so row order does not matter.
        roots = sorted(root(derive_seed(seed, tie)) for tie in ties(example)) if example else [-1]
        parents.update((other, roots[0]) for other in roots[1:] if other != roots[0])
        keys.append(roots[0])
    sizes = Counter(root(key) for key in keys if key >= 0)
    wanted = max(1, round(fraction * sizes.total()))
    chosen, count = set(), 0
    for group in sorted(sizes):
        if abs(count + sizes[group] - wanted) < abs(count - wanted):
            chosen.add(group)
            count += sizes[group]
    if len(sizes) < 2:
        raise UserError("all rows share one photo or group, so none can be held out: leave out --val-fraction")
    if len(chosen) == len(sizes):
        chosen.remove(max(chosen))
    chosen = chosen or {min(sizes, key=lambda group: (sizes[group], group))}
    return [root(key) in chosen for key in keys]
