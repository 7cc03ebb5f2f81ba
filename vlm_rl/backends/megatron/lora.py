"""peft's adapters on Megatron's linear layers. Ranks exchange only the low-rank activations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn


class Adapter(nn.Module):
    """This rank's part of the adapter of the peft layer `like`."""

    def __init__(self, like: Any, inputs: int, outputs: int, is_column: bool, splits_sequence: bool) -> None:
        super().__init__()
        source = like.lora_A.default.weight
        self.down = nn.Parameter(torch.empty(len(source), inputs, dtype=source.dtype))
        self.up = nn.Parameter(torch.empty(outputs, len(source), dtype=source.dtype))
        self.scale, self.enabled = like.scaling["default"], True
        # The matrix that all ranks hold sees only a rank's own tokens, so Megatron must sum its gradient.
        unsplit: Any = self.down if is_column else self.up
        unsplit.sequence_parallel = splits_sequence
        self._exchange = {
            (True, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
            (False, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
        }[is_column, splits_sequence]

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(self._exchange(F.linear(hidden, self.down)), self.up) * self.scale


def adapt_column(layer: Any, fused: list[Any], sizes: list[int], blocks: int) -> list[Adapter | None]:
    """An adapter for each of the fused layers that has one. Their outputs are interleaved in `blocks`."""
    adapters = [
        Adapter(linear, linear.in_features, size, True, layer.config.sequence_parallel)
        if hasattr(linear, "lora_A")
        else None
        for linear, size in zip(fused, sizes, strict=True)
    ]

    def add(_: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        parts = outputs[0].unflatten(-1, (blocks, -1)).split([size // blocks for size in sizes], dim=-1)
        adapted = [
            part + adapter(inputs[0]).view_as(part) if adapter and adapter.enabled else part
            for part, adapter in zip(parts, adapters, strict=True)
        ]
        return torch.cat(adapted, dim=-1).flatten(-2), outputs[1]

    if any(adapters):
        layer.adapters = nn.ModuleList(filter(None, adapters))
        layer.register_forward_hook(add)
    return adapters


def adapt_row(layer: Any, linear: Any) -> Adapter | None:
    if not hasattr(linear, "lora_A"):
        return None
    adapter = Adapter(linear, layer.weight.shape[1], linear.out_features, False, layer.config.sequence_parallel)

    def add(_: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return (outputs[0] + adapter(inputs[0]), outputs[1]) if adapter.enabled else outputs

    layer.adapter = adapter
    layer.register_forward_hook(add)
    return adapter


@contextmanager
def adapters_switched_off(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
