"""Recurrent layers over packs. A node of the prefix tree starts from the state that its parent ended in."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.ops.attention import Lengths, TreeAttention, places_of

State = tuple[Tensor, ...]  # each is [sequences, ...]
# (inputs, lengths, state) -> outputs and the final state, of sequences that lie end to end. No state is all zeros.
# In inference mode it may update the state that it is given, and return that.
Scan = Callable[[Tensor, Lengths, State | None], tuple[Tensor, State]]


class TreeMixer(TreeAttention):
    """What a decoder's layers are given as `attend` in training: attention calls it, and a recurrent layer `recur`."""

    def __init__(
        self, paths: Sequence[tuple[range, ...]], device: torch.device, is_two_way: np.ndarray | None = None
    ) -> None:
        super().__init__(paths, device, is_two_way)
        self._paths, self._device = paths, device
        self.reached: set[int] = set()  # the layers that have come here

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        self.reached.add(layer)
        return super().__call__(layer, query, key, value, scale, window)

    def recur(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """`inputs` is [tokens, width]. Gradients go back through the states."""
        self.reached.add(layer)
        (levels, order), outputs = self._levels, []
        states: State = ()  # of the level before
        for places, lengths, parents in levels:
            before = tuple(part.index_select(0, parents) for part in states) or None
            output, states = scan(inputs.index_select(0, places), lengths, before)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, order)

    @cached_property
    def _levels(self) -> tuple[list[tuple[Tensor, Lengths, Tensor]], Tensor]:
        """The nodes by their depth, and the way back to pack order."""
        by_depth = defaultdict(list)
        for path in self._paths:
            by_depth[len(path)].append(path)
        numbers, levels = dict[range, int](), []
        for _, level in sorted(by_depth.items()):
            parents = torch.tensor([numbers[path[-2]] for path in level if len(path) > 1], device=self._device)
            own = [path[-1] for path in level]
            numbers = {places: number for number, places in enumerate(own)}
            levels.append((places_of(own, self._device), Lengths.of(list(map(len, own)), self._device), parents))
        return levels, torch.cat([places for places, *_ in levels]).argsort()


def stacked(states: Sequence[State | None]) -> State | None:
    """Several sequences' states as one. Each is of one sequence, and None is all zeros."""
    if (some := next(filter(None, states), None)) is None:
        return None
    filled = [state or tuple(map(torch.zeros_like, some)) for state in states]
    return tuple(map(torch.cat, zip(*filled, strict=True)))


def unstacked(state: State) -> list[State]:
    """Copies, since a view would keep the whole batch alive."""
    return [tuple(part.clone() for part in parts) for parts in zip(*(part.split(1) for part in state), strict=True)]
