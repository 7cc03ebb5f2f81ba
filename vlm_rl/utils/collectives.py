"""The little that ranks say to each other. All of it works in one process too.

Every rank runs the whole loop on the whole batch, and only the model's work is shared out. So advantages,
normalisers and the order of the data cannot depend on the number of ranks.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from vlm_rl.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def all_gather(value: Item) -> list[Item]:
    """Every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def all_gather_dict(found: dict[Item, Result], known: Sequence[object] = ()) -> dict[Item, Result]:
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


@contextmanager
def shared_errors() -> Iterator[None]:
    """A `UserError` on one rank is raised on all, so that they can act on it together. No collective may be inside."""
    error = None
    try:
        yield
    except UserError as own:
        error = own
    for first in filter(None, all_gather(error)):
        raise first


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
    found = all_gather_dict(found, known)
    return [found[index] for index in range(len(items))]
