"""The recurrent states of the sequences being decoded, at fixed addresses, where a CUDA graph can update them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_rl.models.ops.recurrent import State
from vlm_rl.rollout.embedded.kv_cache import Cached

_GROWTH = 8  # rows


class RunningStates:
    """Its sequences take the first rows, with no gaps. While a sequence is here, it has no `states` of its own."""

    def __init__(self, layers: Sequence[int]) -> None:
        self._layers = layers
        self.buffers: list[Tensor] = []  # for each part of a state, [layers, rows, ...]
        self.rows: dict[Cached, int] = {}

    def room_for(self, sequences: int) -> int:
        """In rows. A state is large, so the buffers grow only a few rows beyond what is needed."""
        return max([-(-sequences // _GROWTH) * _GROWTH, *(buffer.shape[1] for buffer in self.buffers)])

    def hold(self, sequences: Sequence[Cached], rows: int) -> dict[int, State]:
        """Take in the new ones among `sequences`. Returns each layer's first `rows` states, to be updated in place."""
        for sequence in (one for one in sequences if one not in self.rows):
            parts = [torch.cat(part) for part in zip(*(sequence.states[layer] for layer in self._layers), strict=True)]
            self.buffers = self.buffers or [part.new_empty(len(part), 0, *part.shape[1:]) for part in parts]
            self._grow(rows)
            for buffer, part in zip(self.buffers, parts, strict=True):
                buffer[:, len(self.rows)] = part
            self.rows[sequence], sequence.states = len(self.rows), {}
        self._grow(rows)
        for buffer in self.buffers:  # rows of padding write their keys to one place, so they must be all alike
            buffer[:, len(self.rows) : rows] = 0
        return {layer: tuple(one[depth, :rows] for one in self.buffers) for depth, layer in enumerate(self._layers)}

    def remove(self, sequence: Cached, with_states: bool) -> None:
        """The last sequence moves into its row."""
        if (row := self.rows.pop(sequence, None)) is None:
            return
        if with_states:
            layers = zip(*(buffer[:, row].clone().split(1) for buffer in self.buffers), strict=True)
            sequence.states = dict(zip(self._layers, layers, strict=True))
        if row < (last := len(self.rows)):
            self.rows[max(self.rows, key=self.rows.__getitem__)] = row
            for buffer in self.buffers:
                buffer[:, row] = buffer[:, last]

    def _grow(self, rows: int) -> None:
        for part, old in enumerate(self.buffers):
            if old.shape[1] < rows:
                self.buffers[part] = old.new_empty(len(old), rows, *old.shape[2:])
                self.buffers[part][:, : old.shape[1]] = old
