"""A batch of sequences as the tensors that one decoding pass takes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.ops.attention import Lengths
from vlm_rl.models.ops.paged_attention import PagedKernel, in_torch
from vlm_rl.models.ops.pages import PAGE, PageTable
from vlm_rl.models.ops.recurrent import Scan, State
from vlm_rl.rollout.embedded.kv_cache import Cached


def page_tables(
    prompts: Sequence[Cached], own: Sequence[Cached], device: torch.device, rounded: bool, most_rows: int = 0
) -> tuple[PageTable, PageTable]:
    """`prompts` and `own` are by row. `rounded` pads to a few shapes, since each shape needs a CUDA graph.

    Padding stops at `most_rows`, if that is given.
    """
    size = _rounded if rounded else int
    by_prompt = defaultdict(list)
    for row, prompt in enumerate(prompts):
        by_prompt[prompt].append(row)
    readers, padded_rows = list(by_prompt.values()), size(len(own))
    if most_rows:
        padded_rows = min(padded_rows, most_rows)

    def table(sequences: Sequence[Cached], rows: Sequence[Sequence[int]], count: int, width: int) -> PageTable:
        lengths = [sequence.length for sequence in sequences] + [1] * (count - len(sequences))
        pages = [sequence.pages for sequence in sequences]
        most_pages = _power_of_two(max(map(len, pages))) if rounded else max(map(len, pages))
        arrays = _padded(rows, count, width, -1), np.array(lengths), _padded(pages, count, most_pages, 0)
        return PageTable(*(torch.from_numpy(array).to(device) for array in arrays))

    return (
        table(list(by_prompt), readers, size(len(readers)), size(max(map(len, readers)))),
        table(own, [[row] for row in range(padded_rows)], padded_rows, 1),
    )


class DecodeAttention:
    """Stores each row's new key and value as the last of its `own`, and attends. `states` are updated in place."""

    def __init__(
        self,
        pools: Sequence[Tensor],
        prompts: PageTable,
        own: PageTable,
        kernel: PagedKernel,
        states: Mapping[int, State] | None = None,
    ) -> None:
        self.pools, self.tables, self.kernel, self._states = pools, (prompts, own), kernel, states or {}
        place = own.lengths - 1
        self.slots = own.pages.gather(1, place[:, None] // PAGE)[:, 0] * PAGE + place % PAGE

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        pool = self.pools[layer]
        pool.flatten(2, 3).index_copy_(2, self.slots, torch.stack([key, value]).transpose(1, 2))
        # The faster kernels have no window. They serve while it holds every page, which the shapes alone tell.
        if window and window < PAGE * sum(table.pages.shape[1] for table in self.tables):
            return in_torch(query, pool, *self.tables, scale, window)
        return self.kernel(query, pool, *self.tables, scale)

    def recur(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        output, after = scan(inputs, self._single_tokens, self._states[layer])
        for old, new in zip(self._states[layer], after, strict=True):
            if new is not old:
                old.copy_(new)
        return output

    @cached_property
    def _single_tokens(self) -> Lengths:
        rows = len(self.slots)  # the offsets are made on the device, since a graph cannot copy from the host
        return Lengths([1] * rows, torch.arange(rows + 1, dtype=torch.int32, device=self.slots.device))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _rounded(count: int) -> int:
    return max(8, _power_of_two(count)) if count <= 64 else -(-count // 64) * 64


def _padded(lists: Sequence[Sequence[int]], count: int, width: int, filler: int) -> np.ndarray:
    array = np.full((count, width), filler, dtype=np.int64)
    for row, items in zip(array, lists, strict=False):
        row[: len(items)] = items
    return array
