"""How large the KV cache may be, and how much of it a reply counts for."""

from vlm_rl.rollout.embedded.kv_cache import pages_for
from vlm_rl.settings import RolloutSettings

STRETCH = 16  # tokens between changes to the batch. On a CPU, where looking is free, a reply's end is one too
MOST_REPLIES = 1024  # at once. More would decode no faster, and their logits lie outside the cache
_CPU_CACHE_BYTES = 4 << 30
_PREFILL_BYTES = 2 << 30
_FIRST_TOKENS, _NEXT_TOKENS = 256, 64


def cache_bytes(settings: RolloutSettings, free_gpu_bytes: float | None) -> int:
    """By default half of what the job and prefill leave free. The rest is for logits, graphs and the allocator."""
    if settings.kv_cache_mb is not None:
        return settings.kv_cache_mb << 20
    if free_gpu_bytes is None:
        return _CPU_CACHE_BYTES
    return int(max(free_gpu_bytes - _PREFILL_BYTES, free_gpu_bytes / 2, 0) / 2)


def lasting_bytes(gpu_bytes: int, free_gpu_bytes: float) -> float:
    """A cache up to this size stays, with its graphs. A larger one is freed for the update, which needs the room."""
    return max(min(gpu_bytes / 10, free_gpu_bytes / 5), 0)


def pages_to_admit(history: int, sampled: int, limit: int) -> int:
    """The pages that a reply has, and those that it will soon want, so that few replies are preempted.

    Most replies end far below their limit, so the rest of it is not reserved.
    """
    return pages_for(history + min(max(sampled + _NEXT_TOKENS, _FIRST_TOKENS), limit) + STRETCH)
