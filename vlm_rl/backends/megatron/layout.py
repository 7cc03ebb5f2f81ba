"""Which models a parallel layout can hold, and its process groups."""

from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import initialize_rng_tracker

from vlm_rl.errors import refuse_any
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.settings import BackendSettings, Settings
from vlm_rl.utils.collectives import TIMEOUT


def check_model(family: ModelFamily, settings: Settings) -> None:
    """Refuse, before any weights load, what cannot work."""
    text, layout, name = family.text_config, settings.backend, family.files.name
    unusual = [key for key in ("attention_bias", "mlp_bias") if getattr(text, key, False)]
    if isinstance(family, FastFamily) and family.recurrent_layers:
        unusual.append("recurrent layers")
    elif not (isinstance(family, FastFamily) and family.is_llama) or getattr(text, "hidden_act", "silu") != "silu":
        unusual.append("layers other than Llama's or Qwen's with full causal attention")
    refuse_any(
        (
            not isinstance(family, FastFamily),
            f"backend=megatron cannot train {name}, a plain-path model: set backend=fsdp",
        ),
        (bool(unusual), f"backend=megatron cannot train {name}, which has {' and '.join(unusual)}: set backend=fsdp"),
    )
    tensor, layers, experts = layout.tensor_parallel, text.num_hidden_layers, getattr(text, "num_experts", 0)
    heads, kv_heads, width = text.num_attention_heads, text.num_key_value_heads, text.intermediate_size
    fitting = [size for size in range(1, kv_heads + 1) if kv_heads % size == width % size == 0]
    refuse_any(
        (
            tensor not in fitting,
            f"backend.tensor_parallel={tensor} does not divide {name}'s {heads} heads, {kv_heads} KV heads and "
            f"MLP of {width}: choose from {', '.join(map(str, fitting))}",
        ),
        (
            layout.pipeline_parallel > layers,
            f"backend.pipeline_parallel={layout.pipeline_parallel} is more than {name}'s {layers} layers: lower it",
        ),
        (
            layout.expert_parallel > 1 and not experts,
            f"backend.expert_parallel={layout.expert_parallel}, but {name} has no experts: set it to 1",
        ),
        (
            experts % expert_ranks(layout) > 0,
            f"backend.expert_parallel={layout.expert_parallel} x backend.tensor_parallel={tensor} does not divide "
            f"{name}'s {experts} experts: change one of them",
        ),
        (
            experts > 0 and tensor > 1 and not splits_sequence(layout),
            "experts under backend.tensor_parallel need backend.sequence_parallel: set it to true",
        ),
    )


def splits_sequence(layout: BackendSettings) -> bool:
    return layout.tensor_parallel > 1 and layout.sequence_parallel is not False


def expert_ranks(layout: BackendSettings) -> int:
    """An expert is too narrow to be worth cutting, so tensor-parallel ranks hold different whole ones too."""
    return layout.expert_parallel * layout.tensor_parallel


def layers_by_stage(layers: int, stages: int) -> list[int]:
    """Spare layers go to the middle first: the ends also hold the tower and the head."""
    takers = [*range(1, stages - 1), 0][: layers % stages]
    return [layers // stages + (stage in takers) for stage in range(stages)]


def start_groups(layout: BackendSettings, has_experts: bool) -> None:
    """Megatron keeps them in globals, where an earlier job of a sweep may have left its own."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor_parallel,
        pipeline_model_parallel_size=layout.pipeline_parallel,
        expert_model_parallel_size=expert_ranks(layout) if has_experts else 1,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=int(TIMEOUT.total_seconds()) // 60,
        create_gloo_process_groups=False,
    )
    initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)  # nothing is random: no dropout, no init
