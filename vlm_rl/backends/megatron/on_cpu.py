"""Megatron names the CUDA device outright. These redirects, which change no arithmetic, let it run on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import param_and_grad_buffer as buffers
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor


class _Stream:
    """Also stands for its events. A CPU has nothing to wait for."""

    def record_event(self, *_: Any) -> "_Stream":
        return self

    wait_stream = synchronize = record_event


def _create(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    if keywords.get("device") == "cuda":
        keywords["device"] = "cpu"
    return function(*arguments, **keywords)


def _cuda_type(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *arguments, **keywords)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _on_host(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor


@lru_cache(maxsize=1)
def _groups_of(_world: object) -> dict[tuple[int, ...], Any]:
    return {}


def _shared_group(ranks: list[int], timeout: timedelta | None = None, **_: Any) -> Any:
    """Megatron makes some twenty groups, most of the same ranks, and each of gloo's has a thread that polls."""
    groups = _groups_of(dist.group.WORLD)
    if tuple(ranks) not in groups:
        groups[tuple(ranks)] = dist.new_group(ranks, timeout)
    return groups[tuple(ranks)]


def _unless_alone(collective: Callable[..., Any], *tensors: Tensor, group: Any, **options: Any) -> Any:
    """DDP's collectives are in place, and gloo would copy the whole model about even for one rank."""
    return collective(*tensors, group=group, **options) if group.size() > 1 else None


_REDIRECTS: list[tuple[Any, str, Any]] = [
    *((torch, name, partial(_create, getattr(torch, name))) for name in ("zeros", "ones", "empty", "tensor")),
    (Tensor, "cuda", lambda tensor: tensor),
    (Tensor, "type", _cuda_type),
    (torch.cuda, "current_device", lambda: "cpu"),
    (torch.cuda, "synchronize", lambda: None),
    (torch.cuda, "is_current_stream_capturing", lambda: False),
    (torch.cuda, "current_stream", _Stream),
    (torch.cuda, "stream", nullcontext),
    (parallel_state, "create_group", _shared_group),
    (buffers, "dist_all_gather_func", partial(_unless_alone, buffers.dist_all_gather_func)),
    (buffers, "dist_reduce_scatter_func", partial(_unless_alone, buffers.dist_reduce_scatter_func)),
    (random, "_get_cuda_rng_state", lambda **_: None),
    (random, "_set_cuda_rng_state", lambda *_, **__: None),
    (token_dispatcher, "maybe_move_tensor_to_cpu", _on_host),
    (token_dispatcher.MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream", _Stream()),
]


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Wraps every call into Megatron. On a GPU it does nothing, and on a CPU it leaves nothing behind."""
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiling would need a C++ compiler
            for owner, name, replacement in _REDIRECTS:
                stack.enter_context(patch.object(owner, name, replacement, create=True))
        yield
