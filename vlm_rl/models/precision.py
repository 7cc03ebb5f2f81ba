"""Chooses the dtype and the quantization that a model is opened in."""

import logging
from typing import Any

import torch

from vlm_rl.errors import UserError, refuse_any
from vlm_rl.models.trained import ExportRecord
from vlm_rl.settings import ModelSettings

log = logging.getLogger(__name__)

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "glm4")  # the starts of decoder types whose activations exceed 65,504


def choose_dtype(settings: ModelSettings, device: torch.device, text: Any, record: ExportRecord, quiet: bool) -> str:
    """`text` is the decoder's config."""
    overflows, name = text.model_type.startswith(_OVERFLOW_FLOAT16), settings.dtype
    if name == "float16" and overflows:
        raise UserError(f"the activations of {settings.path} overflow float16: set model.dtype=bfloat16 or float32")
    if name == "auto" and device.type != "cuda":
        return "float32"
    if name == "auto":
        name = record.dtype if record.dtype == "float16" else _half_precision(overflows)
    if not record.needs_float32 or name == "float32":
        return name
    rounds = f"{name} rounds away part of what {settings.path} has learned"
    if settings.dtype == "auto":
        log.warning(f"{rounds}, so it runs in float32. model.dtype={name} is faster and takes half the memory")
        return "float32"
    if not quiet:
        log.warning(f"{rounds}: model.dtype=float32 keeps it")
    return name


def _half_precision(overflows_float16: bool) -> str:
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    return "float32" if overflows_float16 else "float16"


def has_experts(text: Any) -> bool:
    return bool(getattr(text, "num_experts_per_tok", None))


def choose_quantization(settings: ModelSettings, text: Any, record: ExportRecord, is_merged: bool) -> str | None:
    """A checkpoint or an adapter keeps its quantized base. `is_merged` is true of any other model."""
    path, asked = settings.path, settings.quantization
    refuse_any(
        (
            bool(asked) and has_experts(text),
            f"model.quantization={asked} cannot quantize the experts of {path}, which are nearly all of its weights: "
            "set it to null, or choose a dense model",
        ),
        (
            bool(asked and is_merged and record.quantization),
            f"{path} is an adapter merged into a 4-bit base, and model.quantization={asked} would round the adapter "
            "away: set it to null, or name the run or its export with --adapter",
        ),
    )
    if asked and record.input and not record.quantization:
        log.warning(f"{path} was trained without quantization, so model.quantization={asked} changes its results")
    return asked if is_merged else asked or record.quantization
