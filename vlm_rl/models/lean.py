"""The decoder for one new token of each sequence, on a CPU.

There a token costs one read of the weights plus the overhead of each small operation, so this does the work of
transformers' layers in fewer operations, on the very same weights.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vlm_rl.models.attention import Attend


def decode_one_token(decoder: Any, hidden: Tensor, rotary: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
    """[sequences, hidden] in and out."""
    rows, size = len(hidden), rotary[0].shape[-1]
    cos, sin = (part.reshape(-1, rows, 1, size)[0] for part in rotary)  # a text token's M-RoPE axes are all equal
    sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], dim=-1)
    for depth, layer in enumerate(decoder.layers):
        attention, mlp = layer.self_attn, layer.mlp
        normed = _norm(layer.input_layernorm, hidden)
        query, key, value = (
            _project(linear, normed).view(rows, -1, size)
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if "q_norm" in attention._modules:
            query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
        both = torch.cat([query, key], dim=1)
        both = torch.addcmul(both * cos, both.roll(size // 2, -1), sin)
        query, key = both.split_with_sizes([query.shape[1], key.shape[1]], dim=1)
        hidden = hidden + _project(attention.o_proj, attend(depth, query, key, value, attention.scaling).flatten(1))
        normed = _norm(layer.post_attention_layernorm, hidden)
        if "gate_proj" in mlp._modules:
            gated = mlp.act_fn.forward(_project(mlp.gate_proj, normed)).mul_(_project(mlp.up_proj, normed))
            hidden += _project(mlp.down_proj, gated)
        else:
            hidden += mlp(normed[None])[0]
    return decoder.norm(hidden[None])[0]


def few_rows_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`. Asked this way round, BLAS streams the weights instead of repacking them first."""
    return torch.mm(weight, rows.t()).t()


def _project(linear: nn.Module, rows: Tensor) -> Tensor:
    if type(linear) is not nn.Linear or len(rows) == 1:  # it has adapters, or there is nothing to repack for
        return linear.forward(rows)
    product = few_rows_product(rows, linear.weight)
    return product if linear.bias is None else product.add_(linear.bias)


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return torch.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)
