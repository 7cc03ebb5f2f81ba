"""Attention over packs. A branch sees its prompt and its own past, so cost is not quadratic in the pack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from inspect import signature
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

# (layer, queries, keys, values, scale) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

DELEGATED = "vlm_rl"
WINDOWED = "vlm_rl_flash_windows"  # a tower hands over all its windows at once only to a name with "flash" in it
WITHOUT_FLASH: set[torch.device] = set()  # where it has failed its check


def _delegate(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, None]:
    """Hands a decoder layer's attention to the `attend` that the layer was called with."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return keywords["attend"](module.layer_idx, query, key, value, keywords["scaling"])[None], None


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
        return cls(each, torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device))


class BranchAttention:
    """Each segment is one sequence: its tokens are the queries; its prefix and its tokens are the keys."""

    def __init__(self, segments: Sequence[tuple[range, ...]], device: torch.device) -> None:
        self._queries = Lengths.of([len(segment[-1]) for segment in segments], device)
        self._keys = Lengths.of([sum(map(len, segment)) for segment in segments], device)
        key_index = np.concatenate([np.arange(part.start, part.stop) for segment in segments for part in segment])
        self._key_index = torch.from_numpy(key_index).to(device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = key.index_select(0, self._key_index), value.index_select(0, self._key_index)
        return varlen_attention(query, key, value, self._queries, self._keys, scale)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, scale: float, causal: bool = True
) -> Tensor:
    kernel = flash_attention if takes_flash(query.device, query.dtype) else looped_attention
    return kernel(query, key, value, queries, keys, scale, causal)


def takes_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and device not in WITHOUT_FLASH


def looped_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, scale: float, causal: bool = True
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
        own, prefix = q.shape[2], k.shape[2] - q.shape[2] if causal else 0
        if 5 * prefix < own:  # a few idle queries make it square. Under a mask, no block would be skipped
            q = F.pad(q, (0, 0, prefix, 0)) if prefix else q
            output = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
        else:
            mask = torch.ones(own, k.shape[2], dtype=torch.bool, device=q.device).tril(prefix)
            output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        outputs.append(output[:, :, -own:].transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, scale: float, causal: bool = True
) -> Tensor:
    """The same in one FlashAttention call: flash-attn's when it is installed, else torch's."""
    layout = (queries.offsets, keys.offsets, max(queries.each), max(keys.each))
    if _has_flash_attn():
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(query, key, value, *layout, softmax_scale=scale, causal=causal)

    from torch.nn.attention.varlen import varlen_attn

    # A window of all keys is no window, but keeps torch from cuDNN, which would plan anew for each shape.
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0 if causal else max(keys.each))}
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
