"""One new token's attention to keys and values that lie in pages: its group's prompt, then its own past."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlm_rl.models.ops import native
from vlm_rl.models.ops.logprobs import float_matmul
from vlm_rl.models.ops.pages import PageTable

PagedKernel = Callable[[Tensor, Tensor, PageTable, PageTable, float], Tensor]


def in_torch(
    query: Tensor, pool: Tensor, prompts: PageTable, own: PageTable, scale: float, window: int | None = None
) -> Tensor:
    """On any device, but it copies the pages that it reads. `pool` is [2, heads, pages, PAGE, size]."""
    # How many of each table's last keys a row sees. `own` has a sequence for each row, in order.
    reaches = (window - own.lengths, torch.full_like(own.lengths, window)) if window else (None, None)
    first, first_mass = _part(query, pool, prompts, scale, reaches[0])
    second, second_mass = _part(query, pool, own, scale, reaches[1])
    return torch.lerp(first, second, torch.sigmoid(second_mass - first_mass)).to(query.dtype)


def in_c(query: Tensor, pool: Tensor, prompts: PageTable, own: PageTable, scale: float) -> Tensor:
    output, state = query.new_empty(query.shape), query.new_empty(*query.shape[:2], 2)
    native.call("attend", scale, batch_struct(query.shape, pool, prompts, own), query, pool, state, output)
    return output


def batch_struct(query_shape: Sequence[int], pool: Tensor, *tables: PageTable) -> Tensor:
    """`Batch` of `native.c`."""
    structs = ([*map(native.address, table), *table.rows.shape, table.pages.shape[1]] for table in tables)
    return torch.tensor([*query_shape, *pool.shape[1:3], *(word for struct in structs for word in struct)])


def in_triton(query: Tensor, pool: Tensor, prompts: PageTable, own: PageTable, scale: float) -> Tensor:
    from vlm_rl.models.ops.triton_attention import attend  # triton comes with torch's CUDA builds alone

    return attend(query, pool, prompts, own, scale)


def _part(query: Tensor, pool: Tensor, table: PageTable, scale: float, reach: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's attention to its sequence in `table` alone, and the log of its softmax's denominator."""
    heads, size = pool.shape[1], pool.shape[-1]
    sequences, most_rows = table.rows.shape
    keys, values = pool.index_select(2, table.pages.flatten()).view(2, heads * sequences, -1, size)
    queries = query.unflatten(1, (heads, -1))[table.rows].permute(2, 0, 1, 3, 4).reshape(len(keys), -1, size)
    behind = table.lengths.repeat(heads)[:, None, None] - torch.arange(keys.shape[1], device=query.device)
    scores = float_matmul(queries, keys.mT).mul_(scale).masked_fill_(is_unused := behind <= 0, -torch.inf)
    values.masked_fill_(is_unused.mT, 0)  # a page's last owner may have overflowed float16, and 0 x NaN is NaN
    if reach is not None:  # finite, since a window may have left the whole prompt behind
        reach = reach[table.rows].repeat_interleave(query.shape[1] // heads, dim=1).repeat(heads, 1)
        scores.masked_fill_(behind > reach[..., None], -1e30)
    both = torch.cat([float_matmul(scores.softmax(-1).to(values.dtype), values), scores.logsumexp(-1, True)], dim=-1)
    by_row = both.new_zeros(len(query) + 1, heads, query.shape[1] // heads, size + 1)  # the last takes the padding
    by_row[table.rows] = both.view(heads, sequences, most_rows, -1, size + 1).permute(1, 2, 0, 3, 4)
    return by_row[:-1, ..., :-1].flatten(1, 2), by_row[:-1, ..., -1:].flatten(1, 2)
