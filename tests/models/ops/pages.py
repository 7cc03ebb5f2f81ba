"""Ragged groups in scattered pages, and their attention written out one row at a time."""

import torch

from vlm_rl.models.ops.pages import PAGE
from vlm_rl.rollout.embedded.decoding import page_tables
from vlm_rl.rollout.embedded.kv_cache import Cached, pages_for

GROUPS = [(5, [1, 33, 64]), (131, [2]), (32, [70, 1, 1, 9, 31, 32, 3, 4, 5, 6, 7])]


def paged_error(kernel, size=32, dtype=torch.float32, device="cpu", rounded=True):
    torch.manual_seed(0)
    free = (torch.randperm(39) + 1).tolist()

    def sequence(length):
        return Cached([free.pop() for _ in range(pages_for(length))], length)

    prompts = [shared for length, forks in GROUPS for shared in [sequence(length)] * len(forks)]
    own = [sequence(length) for _, forks in GROUPS for length in forks]
    tables = page_tables(prompts, own, torch.device(device), rounded)
    pool = torch.randn(2, 2, 40, PAGE, size).to(device, dtype)
    used = {*range(PAGE), *(slot for one in prompts + own for slot in one.slots().tolist())}
    pool.flatten(2, 3)[:, :, sorted(set(range(40 * PAGE)) - used)] = torch.nan  # as an overflow of float16 leaves them
    query = torch.randn(len(tables[1].rows), 14, size).to(device, dtype)
    expected = []
    for row, sequences in enumerate(zip(prompts, own, strict=True)):
        slots = [slot for one in sequences for slot in one.slots().tolist()]
        keys, values = pool.flatten(2, 3)[:, :, slots].float().repeat_interleave(7, dim=1)
        expected.append(((keys @ query[row, :, :, None].float() * 0.3).softmax(1) * values).sum(1))
    actual = kernel(query, pool, *tables, 0.3)
    assert actual.isfinite().all(), "rows of padding too"
    return float((actual[: len(own)].float() - torch.stack(expected)).abs().max())
