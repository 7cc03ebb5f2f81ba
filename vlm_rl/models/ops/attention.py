"""Attention over packs. A token sees only its own path in the prefix tree, so cost is not quadratic in the pack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from inspect import signature
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from vlm_rl.errors import UserError

# (layer, queries, keys, values, scale) -> output. Tensors are [tokens, heads, head size].
# A sliding layer also gives its `window`: how many keys a query sees, its own included.
Attend = Callable[..., Tensor]

DELEGATED = "vlm_rl"
WINDOWED = "vlm_rl_flash_windows"  # a tower hands over all its windows at once only to a name with "flash" in it
WITHOUT_FLASH: set[torch.device] = set()  # where it has failed its check
_OTHER_ATTENTION = ("softcap", "s_aux", "sinks", "alibi", "position_bias")


def _delegate(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, None]:
    """Hands a decoder layer's attention to the `attend` that the layer was called with."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if unknown := [name for name in _OTHER_ATTENTION if keywords.get(name) is not None]:
        raise UserError(f"the fast path does not know attention with {unknown[0]}: set model.family=plain")
    window = {"window": keywords["sliding_window"]} if keywords.get("sliding_window") else {}
    return keywords["attend"](module.layer_idx, query, key, value, keywords["scaling"], **window)[None], None


def _in_windows(module: Any, query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> tuple[Tensor, None]:
    """A vision tower's attention, in which a patch sees its own window or image."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    windows = Lengths.of(keywords["cu_seq_lens_q"].diff().tolist(), query.device)
    return varlen_attention(query, key, value, windows, windows, keywords["scaling"], causal=False)[None], None


AttentionInterface.register(DELEGATED, _delegate)
AttentionInterface.register(WINDOWED, _in_windows)


@dataclass(frozen=True, slots=True)
class Lengths:
    """The lengths of sequences that lie end to end, and their offsets as varlen kernels take them."""

    each: list[int]
    offsets: Tensor

    @classmethod
    def of(cls, each: list[int], device: torch.device) -> "Lengths":
        offsets = torch.tensor([0, *accumulate(each)], dtype=torch.int32)
        return cls(each, offsets.to(device, non_blocking=True))  # a blocking copy would wait for every kernel


class CausalAttention:
    """Of sequences that lie end to end. Each run of `is_two_way` queries, such as an image's, also sees ahead in it."""

    def __init__(self, queries: Lengths, keys: Lengths, is_two_way: np.ndarray | None = None) -> None:
        self._queries, self._keys, device = queries, keys, queries.offsets.device
        own, seen = list[range](), list[range]()
        query_start = key_start = 0
        for count, key_count in zip(queries.each, keys.each, strict=True) if is_two_way is not None else ():
            edges = np.flatnonzero(np.diff(np.r_[0, is_two_way[query_start : query_start + count], 0]))  # type: ignore[index]
            for start, stop in edges.reshape(-1, 2).tolist():
                own.append(range(query_start + start, query_start + stop))
                seen.append(range(key_start, key_start + key_count - count + stop))
            query_start, key_start = query_start + count, key_start + key_count
        # A run is a sequence of its own, not causal, over the keys up to its end.
        self._runs = [
            (places_of(runs, device), Lengths.of(list(map(len, runs)), device)) for runs in (own, seen) if own
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        output = varlen_attention(query, key, value, self._queries, self._keys, scale, True, window)
        if not self._runs:
            return output
        (own, queries), (seen, keys) = self._runs
        query, key, value = query.index_select(0, own), key.index_select(0, seen), value.index_select(0, seen)
        return output.index_copy(0, own, varlen_attention(query, key, value, queries, keys, scale, False, window))


class TreeAttention:
    """Each leaf is one sequence. Its queries are the tokens that no earlier leaf has, and its path is the keys."""

    def __init__(
        self, paths: Sequence[tuple[range, ...]], device: torch.device, is_two_way: np.ndarray | None = None
    ) -> None:
        """`paths` has, for each node in depth-first order, the places of its ancestors and then its own."""
        leaves = [path for path, following in pairwise([*paths, ()]) if len(following) <= len(path)]
        queries = Lengths.of(np.diff([0, *(path[-1].stop for path in leaves)]).tolist(), device)
        keys = Lengths.of([sum(map(len, path)) for path in leaves], device)
        self._attention = CausalAttention(queries, keys, is_two_way)
        self._key_index = places_of([part for path in leaves for part in path], device)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        key, value = key.index_select(0, self._key_index), value.index_select(0, self._key_index)
        return self._attention(query, key, value, scale, window)


def indexes_of(parts: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(part.start, part.stop) for part in parts])


def places_of(parts: Sequence[range], device: torch.device) -> Tensor:
    return torch.from_numpy(indexes_of(parts)).to(device)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Lengths,
    keys: Lengths,
    scale: float,
    causal: bool = True,
    window: int | None = None,
) -> Tensor:
    kernel = flash_attention if takes_flash(query.device, query.dtype) else looped_attention
    return kernel(
        query, key, value, queries, keys, scale, causal, window if window and window < max(keys.each) else None
    )


def takes_flash(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = device.type == "cuda" and dtype in (torch.bfloat16, torch.float16)
    return is_half and device not in WITHOUT_FLASH and torch.cuda.get_device_capability(device) >= (8, 0)


def looped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Lengths,
    keys: Lengths,
    scale: float,
    causal: bool = True,
    window: int | None = None,
) -> Tensor:
    """On any device. Causal masks are aligned at each sequence's end. Neighbours of one shape share a call."""
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(queries.each, keys.each, strict=True))]
    counts, query_sizes, key_sizes = zip(
        *((count, count * own, count * seen) for count, own, seen in runs), strict=True
    )
    outputs = []
    for count, *pieces in zip(
        counts, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True
    ):
        q, k, v = (piece.unflatten(0, (count, -1)).transpose(1, 2) for piece in pieces)
        if q.is_cuda and (sharing := q.shape[1] // k.shape[1]) > 1:
            # The memory-efficient kernel takes no shared heads, and torch would hold the whole matrix of scores.
            k, v = (piece.repeat_interleave(sharing, dim=1) for piece in (k, v))
        own, prefix = q.shape[2], k.shape[2] - q.shape[2] if causal else 0
        if window and window < k.shape[2]:
            mask = torch.ones(own, k.shape[2], dtype=torch.bool, device=q.device).triu(k.shape[2] - own - window + 1)
            mask = mask.tril(prefix) if causal else mask
            output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        elif 5 * prefix < own:  # a few idle queries make it square. Under a mask, no block would be skipped
            q = F.pad(q, (0, 0, prefix, 0)) if prefix else q
            output = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
        else:
            mask = torch.ones(own, k.shape[2], dtype=torch.bool, device=q.device).tril(prefix)
            output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        outputs.append(output[:, :, -own:].transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Lengths,
    keys: Lengths,
    scale: float,
    causal: bool = True,
    window: int | None = None,
) -> Tensor:
    """The same in one FlashAttention call: flash-attn's when it is installed, else torch's."""
    layout = (queries.offsets, keys.offsets, max(queries.each), max(keys.each))
    behind = window - 1 if window else -1
    if _has_flash_attn():
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            query, key, value, *layout, softmax_scale=scale, causal=causal, window_size=(behind, -1)
        )

    from torch.nn.attention.varlen import varlen_attn

    # A window of all keys is no window, but keeps torch from cuDNN, which would plan anew for each shape.
    options: dict[str, Any] = {"scale": scale, "window_size": (behind, 0 if causal else max(keys.each))}
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        if "enable_gqa" in signature(varlen_attn).parameters:  # torch 2.11 lacks it
            options["enable_gqa"] = True
        else:
            key, value = (tensor.repeat_interleave(sharing, dim=1) for tensor in (key, value))
    output = varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), *layout, **options)
    assert isinstance(output, Tensor)
    return output


@cache
def _has_flash_attn() -> bool:
    return find_spec("flash_attn_2_cuda") is not None
