"""A mixture of experts in a form that a CUDA graph can hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def capturable_experts(decoder: nn.Module) -> Iterator[None]:
    """Where torch has no grouped matrix product of its own, it reads each expert's token count on the host."""
    found = [one for one in decoder.modules() if isinstance(getattr(one, "gate_up_proj", None), Tensor)]
    replaced: list[Any] = [experts for experts in found if not _stays_on_device(experts)]
    for experts in replaced:
        experts.forward = partial(through_every_expert, experts)
    try:
        yield
    finally:
        for experts in replaced:
            del experts.forward


def through_every_expert(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Each expert takes every row. Decoding waits for the weights, and a few dozen rows choose most experts anyway."""
    gate, up = torch.bmm(hidden.expand(len(experts.gate_up_proj), -1, -1), experts.gate_up_proj.mT).chunk(2, dim=-1)
    outputs = torch.bmm(experts.act_fn(gate) * up, experts.down_proj.mT)
    own = outputs[chosen, torch.arange(len(hidden), device=hidden.device)[:, None]]
    return (own * weights[..., None]).sum(1).to(hidden.dtype)


def _stays_on_device(experts: Any) -> bool:
    weight = experts.gate_up_proj
    is_grouped = experts.config._experts_implementation in ("grouped_mm", "auto") and weight.dtype == torch.bfloat16
    return is_grouped and weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
