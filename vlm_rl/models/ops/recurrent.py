"""Recurrent layers over packs. A branch starts from the state that its prompt ended in."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.ops.attention import BranchAttention, Lengths, places_of

State = tuple[Tensor, ...]  # each is [sequences, ...]
# (inputs, lengths, state) -> outputs and the final state, of sequences that lie end to end. No state is all zeros.
Scan = Callable[[Tensor, Lengths, State | None], tuple[Tensor, State]]


class Branches(BranchAttention):
    """What a decoder's layers are given as `attend` in training: attention calls it, and a recurrent layer `recur`."""

    def __init__(
        self, segments: Sequence[tuple[range, ...]], device: torch.device, is_two_way: np.ndarray | None = None
    ) -> None:
        super().__init__(segments, device, is_two_way)
        self._segments, self._device = segments, device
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
        states: State = ()  # of every segment so far
        for places, lengths, parents in levels:
            before = tuple(part.index_select(0, parents) for part in states) or None
            output, after = scan(inputs.index_select(0, places), lengths, before)
            outputs.append(output)
            if len(outputs) < len(levels):
                states = tuple(map(torch.cat, zip(states, after, strict=True))) if states else after
        return torch.cat(outputs).index_select(0, order)

    @cached_property
    def _levels(self) -> tuple[list[tuple[Tensor, Lengths, Tensor]], Tensor]:
        """Shared text, prompts and branches, each after the one that it continues; and the way back to pack order."""
        by_depth = defaultdict(list)
        for segment in self._segments:
            parts = tuple(filter(None, segment))
            by_depth[len(parts)].append(parts)
        numbers, levels = dict[range, int](), []
        for _, level in sorted(by_depth.items()):
            parents = torch.tensor([numbers[parts[-2]] for parts in level if len(parts) > 1], device=self._device)
            own = [parts[-1] for parts in level]
            numbers |= {places: number for number, places in enumerate(own, len(numbers))}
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
