"""`paged_attention.in_torch` as a GPU kernel, which reads each sequence's real keys where they lie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm_rl.models.ops.paged_attention import PAGE, PageTable

_KEYS = 64  # at a time
_FEWEST, _MOST_QUERIES = 16, 64  # of a matrix product's sides


def attend(query: Tensor, pool: Tensor, prompts: PageTable, own: PageTable, scale: float) -> Tensor:
    query, heads, size = query.contiguous(), pool.shape[1], pool.shape[-1]
    sharing = query.shape[1] // heads
    partial = query.new_zeros(query.shape, dtype=torch.float32)
    mass, output = partial.new_zeros(query.shape[:2]), torch.empty_like(query)
    for table in (prompts, own):
        queries = table.rows.shape[1] * sharing
        tile = min(max(triton.next_power_of_2(queries), _FEWEST), _MOST_QUERIES)
        tensors = (query, pool[0], pool[1], *table, partial, mass, output)
        sizes = (table.rows.shape[1], table.pages.shape[1], pool.shape[2])
        constants = (heads, sharing, size, max(triton.next_power_of_2(size), _FEWEST), PAGE, tile, _KEYS, table is own)
        _attend[len(table.rows), heads, triton.cdiv(queries, tile)](*tensors, scale, *sizes, *constants)
    return output


@triton.jit(do_not_specialize=["most_rows", "most_pages", "pool_pages"])  # or each new shape would compile again
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    mass: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    most_rows: tl.tensor,
    most_pages: tl.tensor,
    pool_pages: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    IS_LAST: tl.constexpr,
) -> None:
    """The first launch leaves its softmax in `partial` and `mass`, and the last one carries on from there."""
    sequence, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    number, axis = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
    row = tl.load(rows + sequence * most_rows + number // SHARING, mask=number < most_rows * SHARING, other=-1)
    cell = (row * HEADS + head) * SHARING + number % SHARING
    at, is_real = cell[:, None] * SIZE + axis, (row >= 0)[:, None] & (axis < SIZE)
    queries = tl.load(query + at, mask=is_real, other=0.0)
    if IS_LAST:
        mixed, top = tl.load(partial + at, mask=is_real, other=0.0), tl.load(mass + cell, mask=row >= 0, other=0.0)
        total = tl.full([QUERIES], 1.0, tl.float32)
    else:
        mixed, top = tl.zeros([QUERIES, PADDED_SIZE], tl.float32), tl.full([QUERIES], float("-inf"), tl.float32)
        total = tl.zeros([QUERIES], tl.float32)

    length = tl.load(lengths + sequence).to(tl.int32)
    for first in range(0, length, KEYS):
        place = first + tl.arange(0, KEYS)
        page = tl.load(pages + sequence * most_pages + place // PAGE, mask=place < length, other=0)
        slot = ((head * pool_pages + page) * PAGE + place % PAGE)[:, None] * SIZE + axis
        is_used = (place < length)[:, None] & (axis < SIZE)
        key, value = tl.load(keys + slot, mask=is_used, other=0.0), tl.load(values + slot, mask=is_used, other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where((place < length)[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total, top = total * decay + tl.sum(weights, 1), new_top

    if IS_LAST:
        tl.store(output + at, (mixed / total[:, None]).to(output.dtype.element_ty), mask=is_real)
    else:
        tl.store(partial + at, mixed / total[:, None], mask=is_real)
        tl.store(mass + cell, top + tl.log(total), mask=row >= 0)
