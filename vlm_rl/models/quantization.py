"""A frozen decoder in 4 bits, with bitsandbytes' NF4 kernels.

The weights are read in the dtype that they are stored in. They then stay memory-mapped until each is quantized, and
the 4-bit base is the same whatever dtype a command computes in. The scales are not quantized a second time, because a
CPU and a GPU would round them differently, and an export would not be the model that was trained.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from vlm_rl.models.parts import is_adapter

_BLOCK = 64  # weights that share a float32 scale
NF4_BYTES = 0.5 + 4 / _BLOCK  # for each weight


class Nf4Linear(nn.Module):
    """Not bitsandbytes' `Linear4bit`, which in eval mode on some CPUs repacks its weights and passes no gradient."""

    def __init__(self, linear: nn.Linear, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        packed, state = quantize_4bit(linear.weight.detach().to(device), blocksize=_BLOCK, quant_type="nf4")
        # Parameters, so that the copies of a policy share them as they do its other frozen weights.
        self.packed, self.scales = (nn.Parameter(one, requires_grad=False) for one in (packed, state.absmax))

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(inputs, self.packed, self._state(inputs.dtype), bias=self.bias)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed, self._state(dtype))

    def _state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        shape = torch.Size([self.out_features, self.in_features])
        return QuantState(self.scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)


def quantizable_layers(model: Any) -> Iterator[tuple[str, nn.Linear]]:
    """Yield the decoder's linear layers. The head, the embedding and the vision side are never quantized."""
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    named = model.named_modules()
    return ((name, one) for name, one in named if one in decoder and type(one) is nn.Linear and not is_adapter(name))


def unquantized_modules(config: Any) -> list[str]:
    """The `llm_int8_skip_modules` with which transformers quantizes the same layers."""
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
    quantized = {layer for _, layer in quantizable_layers(model)}
    others = (name for name, one in model.named_modules() if type(one) is nn.Linear and one not in quantized)
    return sorted({".".join(name.split(".")[:2]) for name in others})


def cast_unquantized(model: Any, dtype: torch.dtype) -> None:
    """Make all but the quantizable weights what `from_pretrained` would have made them in `dtype`."""
    from accelerate import init_empty_weights

    for weight in set(model.parameters()) - {layer.weight for _, layer in quantizable_layers(model)}:
        weight.data = weight.data.to(dtype)
    with init_empty_weights(include_buffers=False):
        fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    stored = model.state_dict().keys()
    for name, buffer in fresh.named_buffers():  # some, such as Gemma's scale of the embedding, depend on the dtype
        module, _, key = name.rpartition(".")
        setattr(model.get_submodule(module), key, model.get_buffer(name).to(buffer.dtype) if name in stored else buffer)


def quantize(model: Any, device: torch.device) -> None:
    """One layer at a time, so that the device never holds more than one of them unquantized."""
    for name in [name for name, _ in quantizable_layers(model)]:
        model.set_submodule(name, Nf4Linear(model.get_submodule(name), device))


def round_to_nf4(model: Any, dtype: torch.dtype) -> None:
    """Give ordinary linear layers the values of the 4-bit ones, so that adapters can be merged into them."""
    for _, layer in quantizable_layers(model):
        layer.weight.data = Nf4Linear(layer, layer.weight.device).dequantized(dtype)
