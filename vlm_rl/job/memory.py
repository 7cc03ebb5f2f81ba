"""What a training job will need on each rank, worked out from the model's shapes. No weights are loaded."""

import copy
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from vlm_rl.models.parts import choose_trainable, is_adapter, vision_parameters
from vlm_rl.settings import Settings


def estimate(config: Any, settings: Settings, ranks: int, dtype: str) -> dict[str, int]:
    """Bytes on the device of the fullest rank, by part. The weights and the optimiser are counted; the rest is rough.

    A server's own memory, and what `backend.cpu_offload` moves to the host, are not included.
    """
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
        choose_trainable(model, settings.model)
    size = getattr(torch, dtype).itemsize
    count = _megatron_state if settings.backend.name == "megatron" else _fsdp_state
    parts = count(model, settings, ranks, size)
    if not settings.algorithm.has_reference or all(
        is_adapter(n) for n, w in model.named_parameters() if w.requires_grad
    ):
        del parts["reference"]
    parts["activations"] = _activations(config.get_text_config(), settings, size)
    return {part: int(amount) for part, amount in parts.items() if amount}


def frozen_bytes(config: Any, dtype: str) -> int:
    """Of a model that every rank holds whole, such as a teacher."""
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
    return getattr(torch, dtype).itemsize * sum(weight.numel() for weight in model.parameters())


def _fsdp_state(model: Any, settings: Settings, ranks: int, size: int) -> dict[str, float]:
    total = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if ranks == 1 and not settings.backend.cpu_offload:
        masters = 4 * trained if size < 4 else 0
        return {
            "weights": size * total + masters,
            "gradients": 4 * trained,
            "optimiser": 8 * trained,
            "reference": size * trained,
        }
    share = 0 if settings.backend.cpu_offload else 1 / (settings.backend.shard_size or ranks)
    whole = total if settings.rollout.name == "embedded" else _frozen_vision(model)
    layers = model.get_decoder().layers
    in_layers = sum(weight.numel() for weight in layers.parameters() if weight.requires_grad)
    return {
        "weights": size * whole + share * (4 * trained + size * max(0, total - trained - whole)),
        "gradients": share * 4 * trained,
        "optimiser": share * 8 * trained,
        "reference": share * size * trained,
        # What lies outside the layers, and two of them: gathered, with gradients, and those again in float32.
        "gathered layers": (2 * size + 4) * (trained - in_layers + 2 * in_layers / len(layers)),
    }


def _megatron_state(model: Any, settings: Settings, ranks: int, size: int) -> dict[str, float]:
    backend = settings.backend
    replicas = ranks // (backend.tensor_parallel * backend.pipeline_parallel)
    vision, layers = set(vision_parameters(model).values()), set(model.get_decoder().layers.parameters())
    embedded = settings.rollout.name == "embedded"
    parts = dict.fromkeys(("weights", "gradients", "optimiser", "reference"), 0.0)
    for name, weight in model.named_parameters():
        parts["weights"] += size * weight.numel() if embedded else 0
        if weight in vision and embedded and not weight.requires_grad:
            continue
        if name == "lm_head.weight" and backend.pipeline_parallel > 1:
            continue  # the first stage is the fullest, and this lies on the last
        experts = backend.expert_parallel if ".experts." in name else 1
        split = 1 if weight in vision else backend.tensor_parallel * experts
        own = weight.numel() / split / (backend.pipeline_parallel if weight in layers else 1)
        parts["weights"] += size * own
        parts["reference"] += size * own
        if weight.requires_grad:
            parts["gradients"] += 4 * own
            parts["optimiser"] += (12 if size < 4 else 8) * own * experts / replicas
    return parts


def _frozen_vision(model: Any) -> int:
    return sum(weight.numel() for weight in vision_parameters(model).values() if not weight.requires_grad)


def _activations(text: Any, settings: Settings, size: int) -> float:
    """Of one pack in the decoder. A pipeline has as many packs in flight as stages, so it saves none."""
    backend = settings.backend
    routed = getattr(text, "num_experts_per_tok", 0) * getattr(text, "moe_intermediate_size", 0)
    routed += getattr(text, "shared_expert_intermediate_size", 0)
    one_layer = 10 * text.hidden_size + 4 * (routed or text.intermediate_size)
    kept = text.hidden_size if backend.gradient_checkpointing else one_layer
    return size * backend.max_tokens_per_pack * (text.num_hidden_layers * kept + one_layer) / backend.tensor_parallel
