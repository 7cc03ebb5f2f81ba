"""The decoder for one new token of each sequence, on a CPU.

There a token costs one read of the weights plus the overhead of each small operation, so this does the work of
transformers' layers in fewer operations, on the very same weights: where it can, in one call of `native.c`.
"""

from typing import Any

import torch
from torch import Tensor

from vlm_rl.models.ops import native
from vlm_rl.models.ops.attention import Attend
from vlm_rl.models.ops.paged_attention import batch_struct, in_c
from vlm_rl.models.ops.skinny_gemm import MOST_ROWS, Projection, rms_norm, scratch_for
from vlm_rl.models.policy import FastPolicy
from vlm_rl.rollout.embedded.decoding import DecodeAttention


class CpuDecoder:
    """Stands in for a policy's `read_next` and `logits`, for as long as its weights stay where they are."""

    def __init__(self, policy: FastPolicy) -> None:
        self._family, self._decoder = policy.family, policy.model.get_decoder()
        self._embed = policy.model.get_input_embeddings()
        self._head = Projection([policy.model.get_output_embeddings()])
        self._as_transformers = policy.read_next  # for layers of any other shape
        self._layers = [_Layer(layer) for layer in self._decoder.layers] if policy.family.is_llama else []
        structs = [layer.struct() for layer in self._layers]
        self._structs = torch.tensor(structs) if structs and all(structs) else None

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def read_next(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        if not self._layers:
            return self._as_transformers(token_ids, positions, attend)
        hidden = self._embed(token_ids)
        rotary = self._decoder.rotary_emb(hidden[None], self._family.rotary_input(positions[None]))
        size = rotary[0].shape[-1]
        # A text token's M-RoPE axes are all equal.
        cos, sin = (part.reshape(-1, len(hidden), 1, size)[0] for part in rotary)
        sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], dim=-1)
        is_paged_in_c = isinstance(attend, DecodeAttention) and attend.kernel is in_c
        if is_paged_in_c and self._structs is not None and len(hidden) <= MOST_ROWS:
            self._in_c(hidden, cos, sin, attend)
        else:
            for depth, layer in enumerate(self._layers):
                hidden = layer.feed_forward(layer.attend(hidden, cos, sin, attend, depth))
        return self._decoder.norm(hidden[None])[0]

    def _in_c(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Any) -> None:
        config, (rows, _, size) = self._family.text_config, cos.shape
        widest = max(2 * config.intermediate_size, 3 * config.num_attention_heads * size, config.hidden_size)
        batch = batch_struct((rows, config.num_attention_heads, size), attend.pools[0], *attend.tables)
        cache = (batch, torch.tensor(list(map(native.address, attend.pools))), attend.slots)
        buffers = (*hidden.new_empty(2, rows, widest), scratch_for(rows, widest))
        native.call("decode", config.rms_norm_eps, self._structs, len(self._layers), *cache, cos, sin, hidden, *buffers)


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

    def struct(self) -> list[int]:
        """`Layer` of `native.c`, or nothing if this is not one."""
        if not self._is_dense or "silu" not in type(self._mlp.act_fn).__name__.lower():
            return []
        projections = (self._qkv, self._out, self._gate_up, self._down)
        gains = [norm.weight for norm in self._head_norms] or [None, None]
        if not all(one.is_native for one in projections) or not native.takes(*gains):
            return []
        return [*(word for one in projections for word in one.struct.tolist()), *map(native.address, gains)]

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
