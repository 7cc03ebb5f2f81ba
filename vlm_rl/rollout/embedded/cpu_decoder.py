"""The decoder for one new token of each sequence, on a CPU.

There a token costs one read of the weights plus the overhead of each small operation, so this does the work of
transformers' layers in fewer operations, on the very same weights.
"""

from typing import Any

import torch
from torch import Tensor

from vlm_rl.models.ops.attention import Attend
from vlm_rl.models.ops.skinny_gemm import Projection, rms_norm
from vlm_rl.models.policy import FastPolicy


class CpuDecoder:
    """Stands in for a policy's `read_next` and `logits`, for as long as its weights stay where they are."""

    def __init__(self, policy: FastPolicy) -> None:
        self._family, self._decoder = policy.family, policy.model.get_decoder()
        self._embed = policy.model.get_input_embeddings()
        self._head = Projection([policy.model.get_output_embeddings()])
        self._layers = [_Layer(layer) for layer in self._decoder.layers]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def read_next(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        hidden = self._embed(token_ids)
        rotary = self._decoder.rotary_emb(hidden[None], self._family.rotary_input(positions[None]))
        size = rotary[0].shape[-1]
        # A text token's M-RoPE axes are all equal.
        cos, sin = (part.reshape(-1, len(hidden), 1, size)[0] for part in rotary)
        sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], dim=-1)
        for depth, layer in enumerate(self._layers):
            hidden = layer.feed_forward(layer.attend(hidden, cos, sin, attend, depth))
        return self._decoder.norm(hidden[None])[0]


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], layer.input_layernorm)
        self._out, self._scale = Projection([attention.o_proj]), attention.scaling
        self._heads = [linear.out_features // attention.head_dim for linear in (attention.q_proj, attention.k_proj)]
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._mlp, self._mlp_norm, self._is_dense = mlp, layer.post_attention_layernorm, hasattr(mlp, "gate_proj")
        if self._is_dense:
            self._gate_up = Projection([mlp.gate_proj, mlp.up_proj], self._mlp_norm)
            self._activation, self._down = mlp.act_fn.forward, Projection([mlp.down_proj])

    def attend(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend, depth: int) -> Tensor:
        size = cos.shape[-1]
        heads = self._qkv(hidden).view(len(hidden), -1, size)
        rotated, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], dim=1)
        if self._head_norms:
            rotated = torch.cat(list(map(rms_norm, self._head_norms, rotated.split(self._heads, dim=1))), dim=1)
        query, key = torch.addcmul(rotated * cos, rotated.roll(size // 2, -1), sin).split_with_sizes(self._heads, dim=1)
        return self._out(attend(depth, query, key, value, self._scale).flatten(1), hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        if not self._is_dense:
            return hidden + self._mlp(rms_norm(self._mlp_norm, hidden)[None])[0]
        gate, up = self._gate_up(hidden).chunk(2, dim=1)
        return self._down(self._activation(gate).mul_(up), hidden)
