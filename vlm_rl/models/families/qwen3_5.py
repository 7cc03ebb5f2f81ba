"""Qwen3.5, dense and MoE: Qwen3-VL's vision side, and a decoder in which three layers of four are recurrent."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_rl.models.families.base import ModelFiles
from vlm_rl.models.families.qwen_vl import QwenVL
from vlm_rl.models.ops.attention import Lengths
from vlm_rl.models.ops.delta_rule import causal_convolution, gated_delta_rule
from vlm_rl.models.ops.recurrent import State


class Qwen35(QwenVL):
    has_llama_layers = False
    recurrent_kinds = ("linear_attention",)
    sglang_refusal = "its recurrent layers have not been tested against the real server, which cannot run them on a CPU"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        text = self.text_config
        memory = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        self.state_bytes = 4 * memory * len(self.recurrent_layers)

    def take_over_attention(self, model: Any) -> None:
        super().take_over_attention(model)
        for depth in self.recurrent_layers:
            mixer = model.get_decoder().layers[depth].linear_attn
            mixer.forward = partial(_mix, mixer)


def _mix(mixer: Any, hidden_states: Tensor, attend: Any, **_: Any) -> Tensor:
    """In place of transformers' forward, which takes the whole pack for one sequence."""
    hidden = hidden_states[0]
    inputs = torch.cat([mixer.in_proj_qkv(hidden), mixer.in_proj_a(hidden), mixer.in_proj_b(hidden)], dim=1)
    read = attend.recur(mixer.layer_idx, partial(_scan, mixer), inputs)
    gated = mixer.norm(read.reshape(-1, mixer.head_v_dim), mixer.in_proj_z(hidden).reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(gated.view(1, len(hidden), -1))


def _scan(mixer: Any, inputs: Tensor, lengths: Lengths, state: State | None) -> tuple[Tensor, State]:
    """A state is the convolution's last inputs, and the delta rule's memory."""
    past, memory = state or (None, None)
    mixed, rate, beta = inputs.split([mixer.conv_dim, mixer.num_v_heads, mixer.num_v_heads], dim=1)
    mixed, past = causal_convolution(mixed, mixer.conv1d.weight[:, 0], lengths, past)
    query, key, value = F.silu(mixed).split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=1)
    query, key = (
        heads.unflatten(1, (-1, mixer.head_k_dim)).repeat_interleave(mixer.num_v_heads // mixer.num_k_heads, dim=1)
        for heads in (query, key)
    )
    decay = -mixer.A_log.float().exp() * F.softplus(rate.float() + mixer.dt_bias)
    value = value.unflatten(1, (-1, mixer.head_v_dim))
    read, memory = gated_delta_rule(query, key, value, decay, beta.sigmoid(), lengths, memory)
    return read, (past, memory)
