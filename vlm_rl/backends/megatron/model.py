"""A transformers decoder, described as the arguments of Megatron's GPTModel."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_mlp_module_spec_for_backend
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from vlm_rl.backends.megatron.layout import expert_ranks, layers_by_stage, splits_sequence
from vlm_rl.models.ops.attention import Attend
from vlm_rl.models.ops.self_check import Results, agrees, noise, with_gradients
from vlm_rl.models.policy import Policy
from vlm_rl.settings import BackendSettings

vars(moe_utils).setdefault("te_general_gemm", None)  # without TransformerEngine, 0.16's router reads it undefined


@dataclass(kw_only=True)
class PackLayout(PackedSeqParams):
    """Megatron hands this to each layer's attention, also when it computes a layer again."""

    attend: Attend
    cos: Tensor  # [tokens, 1, head size]
    sin: Tensor


class PackAttention(nn.Module):
    """Rotates by transformers' own angles, since Megatron's M-RoPE is Qwen2's alone, and attends by branch."""

    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return heads * packed_seq_params.cos + torch.cat((-second, first), dim=-1) * packed_seq_params.sin

        query, key, value = rotated(query.squeeze(1)), rotated(key.squeeze(1)), value.squeeze(1)
        return packed_seq_params.attend(self._layer, query, key, value, query.shape[-1] ** -0.5).flatten(1)[:, None]


class _UnfusedEngine(TESpecProvider):
    """Norms stay apart from the linear layers: LoRA reads their output, and weights keep one set of names."""

    def fuse_layernorm_and_linear(self) -> bool:
        return False


class _RmsNorm(nn.RMSNorm):
    """Megatron's wrapper of this refuses sequence parallel, for want of the mark that has its gradient summed."""

    weight: Any

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel


def uses_transformer_engine(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("transformer_engine") is not None


def gpt_arguments(policy: Policy, layout: BackendSettings) -> dict[str, Any]:
    config, model = _config(policy, layout), policy.model
    counts = layers_by_stage(config.num_layers, layout.pipeline_parallel)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    own_layers = model.get_decoder().layers[sum(counts[:stage]) : sum(counts[: stage + 1])]
    provider, norm = (
        (_UnfusedEngine(), TENorm) if uses_transformer_engine(policy.device) else (LocalSpecProvider(), _RmsNorm)
    )
    specs = [_layer_spec(config, provider, norm, hasattr(layer.mlp, "experts")) for layer in own_layers]
    return {
        "config": config,
        "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
        "transformer_layer_spec": TransformerBlockSubmodules(specs, norm),
        "vocab_size": len(policy.bias) + -len(policy.bias) % layout.tensor_parallel,
        "max_sequence_length": policy.family.context_length,
        "pre_process": stage == 0,
        "post_process": stage == len(counts) - 1,
        "share_embeddings_and_output_weights": model.get_output_embeddings().weight
        is model.get_input_embeddings().weight,
        "position_embedding_type": "none",
        "scatter_embedding_sequence_parallel": False,  # the images go in first
    }


def _config(policy: Policy, layout: BackendSettings) -> TransformerConfig:
    text, attention = policy.family.text_config, policy.model.get_decoder().layers[0].self_attn
    dtype = policy.model.get_input_embeddings().weight.dtype
    options: dict[str, Any] = {}
    if layout.pipeline_parallel > 1:
        stages = [["decoder"] * count for count in layers_by_stage(text.num_hidden_layers, layout.pipeline_parallel)]
        options["pipeline_model_parallel_layout"] = [["embedding", *stages[0]], *stages[1:-1], [*stages[-1], "loss"]]
    if layout.gradient_checkpointing:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if getattr(text, "num_experts", 0):
        options |= {
            "num_moe_experts": text.num_experts,
            "moe_ffn_hidden_size": text.moe_intermediate_size,
            "moe_router_topk": text.num_experts_per_tok,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",  # in bfloat16, near ties go to other experts from pass to pass
            "moe_permute_fusion": uses_transformer_engine(policy.device) and moe_utils.fused_permute is not None,
            "moe_grouped_gemm": uses_transformer_engine(policy.device),
            "expert_model_parallel_size": expert_ranks(layout),
            "expert_tensor_parallel_size": 1,
        }
    return TransformerConfig(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=attention.head_dim,
        qk_layernorm=hasattr(attention, "q_norm"),
        add_qkv_bias=attention.q_proj.bias is not None,
        add_bias_linear=False,
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=policy.device.type == "cuda" and _fused_swiglu_agrees(dtype, policy.device),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        calculate_per_token_loss=True,  # so that it averages nothing: our losses are shares of a sum
        tensor_model_parallel_size=layout.tensor_parallel,
        pipeline_model_parallel_size=layout.pipeline_parallel,
        sequence_parallel=splits_sequence(layout),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths need it, even with no experts
        **options,
    )


def _fused_swiglu_agrees(dtype: torch.dtype, device: torch.device) -> bool:
    def results(swiglu: Callable[[Tensor], Tensor]) -> Results:
        return lambda: with_gradients(swiglu, noise([(33, 1, 64)], dtype, device))

    fused = results(lambda both: bias_swiglu_impl(both, None))
    return agrees("Megatron's fused SwiGLU", fused, results(lambda both: F.silu(both[..., :32]) * both[..., 32:]))


def _layer_spec(config: TransformerConfig, provider: Any, norm: Any, has_experts: bool) -> Any:
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = norm
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    attention.core_attention = PackAttention
    attention.linear_qkv, attention.linear_proj = provider.column_parallel_linear(), provider.row_parallel_linear()
    layer.mlp = get_mlp_module_spec_for_backend(
        provider, config.num_moe_experts if has_experts else None, config.moe_grouped_gemm
    )
    return spec
