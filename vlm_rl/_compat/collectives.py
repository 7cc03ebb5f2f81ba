"""Sharing out work whose inputs every rank has, and whose results every rank gets."""

import io
import pickle
from collections.abc import Callable, Sequence

from vlm_rl.utils.collectives import Item, Result, all_gather, rank, shared_errors, world_size


def merged(found: dict[Item, Result], known: Sequence[object] = ()) -> dict[Item, Result]:
    """Every rank's entries, on every rank. Objects in `known`, a list that all ranks have, travel as their index."""
    if world_size() == 1:
        return found
    indexes = {id(item): index for index, item in enumerate(known)}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return indexes.get(id(item))

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return known[index]

    Writer(message := io.BytesIO()).dump(found)
    theirs = (Reader(io.BytesIO(other)).load() for other in all_gather(message.getvalue()))
    return {key: value for entries in theirs for key, value in entries.items()}


def own_share(costs: Sequence[int], place: tuple[int, int] | None = None) -> list[int]:
    """The indexes that fall to this rank, in order, when the costliest left always goes to the least loaded rank.

    `place` is (own number, how many), where the takers are not the ranks themselves.
    """
    me, takers = place or (rank(), world_size())
    loads, own = [0] * takers, []
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        taker = loads.index(min(loads))
        loads[taker] += costs[index]
        if taker == me:
            own.append(index)
    return sorted(own)


def shared_map(
    function: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    costs: Sequence[int],
    known: Sequence[object] = (),
) -> list[Result]:
    """`function(items)`, each rank computing its own share, which may be empty."""
    own = own_share(costs)
    with shared_errors():
        found = dict(zip(own, function([items[index] for index in own]), strict=True))
    found = merged(found, known)
    return [found[index] for index in range(len(items))]
