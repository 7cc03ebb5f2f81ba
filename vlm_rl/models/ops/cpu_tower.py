"""SigLIP's attention and activation in `native.c`, for passes of a vision tower that need no gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_rl.models.ops import native, onednn

_BLOCK = 64  # as in `native.c`
_TOWERS = ("Idefics3Vision", "SmolVLMVision", "Siglip")


def use_native_tower(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        name = type(module).__name__
        if name.startswith(_TOWERS) and name.endswith("Attention") and module.head_dim == _BLOCK:
            module.forward = partial(_attention, module, module.forward)
        elif name.startswith(_TOWERS) and name.endswith("MLP") and module.config.hidden_act == "gelu_pytorch_tanh":
            module.forward = partial(_mlp, module, module.forward)


def _takes(hidden: Tensor) -> bool:
    return not torch.is_grad_enabled() and native.takes(hidden)


def _attention(
    layer: Any, stock: Callable[..., Any], hidden_states: Tensor, attention_mask: Tensor | None = None, **keywords: Any
) -> Any:
    _, tokens, _ = hidden_states.shape
    if not _takes(hidden_states) or attention_mask is not None or tokens % _BLOCK:
        return stock(hidden_states, attention_mask, **keywords)
    output, scratch = torch.empty_like(hidden_states), hidden_states.new_empty(torch.get_num_threads(), tokens, _BLOCK)
    for hidden, out in zip(hidden_states, output, strict=True):
        keys = layer.k_proj(hidden).view(-1, _BLOCK, layer.num_heads, _BLOCK).permute(2, 0, 3, 1)
        values = layer.v_proj(hidden).view(tokens, -1, _BLOCK).transpose(0, 1)
        native.call(
            "attend_to_all", layer.scale, layer.q_proj(hidden), keys, values, tokens, layer.num_heads, scratch, out
        )
    return layer.out_proj(output), None


def _mlp(layer: Any, stock: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    first = layer.fc1
    if not _takes(hidden) or type(first) is not nn.Linear or first.out_features % 16:
        return stock(hidden)
    wide = onednn.matmul(hidden, first.weight.T)
    native.call("bias_gelu", 0, wide, first.bias, wide.shape[:-1].numel(), first.out_features)
    return layer.fc2(wide)
