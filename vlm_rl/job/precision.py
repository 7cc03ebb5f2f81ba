"""Refuses the jobs that cannot use a 4-bit base, an 8-bit optimiser or float16."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vlm_rl.errors import UserError, refuse_any, require_bitsandbytes
from vlm_rl.settings import Settings
from vlm_rl.types import Group

if TYPE_CHECKING:
    from vlm_rl.models.trained import ModelSource


def as_opened(settings: Settings, source: "ModelSource") -> Settings:
    """With the quantization that a checkpoint brings."""
    return replace(settings, model=replace(settings.model, quantization=source.quantization))


def check_installed(settings: Settings) -> None:
    if settings.model.quantization:
        require_bitsandbytes(f"model.quantization={settings.model.quantization}")
    if settings.optim.name == "adamw_8bit":
        require_bitsandbytes("optim.name=adamw_8bit")


def check_sampling(settings: Settings) -> None:
    refuse_any(
        (
            bool(settings.model.quantization) and settings.rollout.name != "embedded",
            f"rollout={settings.rollout.name} would sample from the unquantized model, and this one has "
            f"model.quantization={settings.model.quantization}: set rollout=embedded. A server can run its export",
        )
    )


def check_training(settings: Settings, ranks: int, dtype: str) -> None:
    check_sampling(settings)
    model, is_megatron = settings.model, settings.backend.name == "megatron"
    quantized, in_8_bits = f"model.quantization={model.quantization}", settings.optim.name == "adamw_8bit"
    refuse_any(
        (
            bool(model.quantization) and not model.lora.rank,
            f"with {quantized} the decoder is frozen, and only adapters can train: set model.lora.rank=16. To train "
            "all weights, start from a model that is not quantized, such as an export",
        ),
        (
            bool(model.quantization) and is_megatron,
            f"Megatron's layers cannot hold the 4-bit weights of {quantized}: set backend=fsdp",
        ),
        (
            in_8_bits and (is_megatron or ranks > 1 or settings.backend.cpu_offload),
            "optim.name=adamw_8bit keeps its state in blocks that cannot be sharded, so it needs backend=fsdp, nproc=1 "
            "and backend.cpu_offload=false: set optim.name=adamw, whose state is divided among the ranks",
        ),
        (
            dtype == "float16" and is_megatron,
            "backend=megatron has no loss scaling, which float16 needs: set backend=fsdp, or model.dtype=float32 "
            "(or bfloat16, if the GPU has it)",
        ),
    )


def refuse_overflow(groups: Sequence[Group]) -> None:
    """Training skips such a step, but an evaluation would score meaningless replies."""
    for group in groups:
        if any(math.isnan(sum(turn.logprobs)) for episode in group.episodes for turn in episode.turns):
            raise UserError(
                f"the model's activations overflow float16 on row {group.task.row.index}: set model.dtype=float32, "
                "or bfloat16 if the GPU has it"
            )
