"""The model's state on each rank of a training job, counted from the model's shapes. No weights are loaded."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from vlm_rl.models.parts import choose_trainable, is_adapter, vision_parameters
from vlm_rl.models.quantization import NF4_BYTES, quantizable_layers
from vlm_rl.settings import ModelSettings, Settings


class Shapes:
    """A model as it would train, with its adapters, on the meta device."""

    def __init__(self, config: Any, settings: ModelSettings) -> None:
        with torch.device("meta"):
            self.model = model = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
            choose_trainable(model, settings)
        self.named: dict[str, Tensor] = dict(model.named_parameters())
        self.weights = set(self.named.values())
        self.trained = {weight for weight in self.weights if weight.requires_grad}
        self.adapters = {weight for name, weight in self.named.items() if is_adapter(name)}
        self.vision: set[Tensor] = set(vision_parameters(model).values())
        self.layers: list[set[Tensor]] = [set(layer.parameters()) for layer in model.get_decoder().layers]
        self.head: Tensor = model.get_output_embeddings().weight
        self.embeddings: set[Tensor] = {one.weight for one in model.modules() if isinstance(one, nn.Embedding)}
        self.quantized: set[Tensor] = {one.weight for _, one in quantizable_layers(model) if settings.quantization}

    def bytes_of(self, weights: set[Tensor], size: int) -> float:
        """`size` is the bytes of an element that is not quantized."""
        return size * count(weights - self.quantized) + NF4_BYTES * count(weights & self.quantized)


_SHAPES: dict[str, Shapes] = {}


def shapes_of(config: Any, settings: ModelSettings) -> Shapes:
    """Each is built once, since a search for overrides that fit asks hundreds of times."""
    key = repr(
        (config.to_dict(), settings.lora, settings.freeze_vision, settings.train_projector, settings.quantization)
    )
    if key not in _SHAPES:
        _SHAPES[key] = Shapes(config, settings)
    return _SHAPES[key]


def count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def estimate(config: Any, settings: Settings, ranks: int, dtype: str, last_stage: bool = False) -> dict[str, int]:
    """Bytes of weights, gradients, optimiser state and reference on one rank: the first, or a pipeline's last.

    What `backend.cpu_offload` keeps in the host's memory is the part "offloaded".
    """
    model, size = shapes_of(config, settings.model), getattr(torch, dtype).itemsize
    reference_size = size if settings.algorithm.has_reference and model.trained - model.adapters else 0
    if settings.backend.name == "megatron":
        parts = _megatron_state(model, settings, ranks, size, reference_size, last_stage)
    else:
        parts = _fsdp_state(model, settings, ranks, size, reference_size)
    return {part: int(amount) for part, amount in parts.items() if amount}


def moment_bytes(model: Shapes, settings: Settings) -> float:
    """Of AdamW's two moments, over all ranks. In 8 bits, each block of 256 has a float32 scale."""
    in_8_bits = count(model.trained - model.embeddings) if settings.optim.name == "adamw_8bit" else 0
    return 2 * (1 + 4 / 256) * in_8_bits + 8 * (count(model.trained) - in_8_bits)


def sharded_weights(model: Shapes, settings: Settings, ranks: int) -> set[Tensor]:
    """Those that FSDP shards. The rank holds the others whole."""
    if settings.backend.name != "fsdp" or (ranks == 1 and not settings.backend.cpu_offload):
        return set()
    return model.trained if settings.rollout.name == "embedded" else model.trained | (model.weights - model.vision)


def _fsdp_state(model: Shapes, settings: Settings, ranks: int, size: int, reference_size: int) -> dict[str, float]:
    total, trained = count(model.weights), count(model.trained)
    if not (sharded := count(sharded_weights(model, settings, ranks))):
        return {
            "weights": model.bytes_of(model.weights, size) + (4 * trained if size < 4 else 0),
            "gradients": 4 * trained,
            "optimiser": moment_bytes(model, settings),
            "reference": reference_size * trained,
        }
    share = 1 / (settings.backend.shard_size or ranks)
    whole = model.bytes_of(model.weights, size) if settings.rollout.name == "embedded" else size * (total - sharded)
    shards = {
        "weights": share * (4 * trained + size * (sharded - trained)),
        "gradients": share * 4 * trained,
        "optimiser": share * 8 * trained,
        "reference": share * reference_size * sharded,
    }
    if settings.backend.cpu_offload:
        return {"weights": whole, "offloaded": sum(shards.values())}
    return shards | {"weights": whole + shards["weights"]}


def _megatron_state(
    model: Shapes, settings: Settings, ranks: int, size: int, reference_size: int, last_stage: bool
) -> dict[str, float]:
    backend, depth = settings.backend, len(model.layers)
    replicas = ranks // (backend.tensor_parallel * backend.pipeline_parallel)
    vision, layers = model.vision, set().union(*model.layers)
    parts = dict.fromkeys(("weights", "gradients", "optimiser", "reference"), 0.0)
    for name, weight in model.named.items():
        is_frozen_vision = weight in vision and not weight.requires_grad
        parts["weights"] += size * weight.numel() if settings.rollout.name == "embedded" or is_frozen_vision else 0
        # The last stage has the head in place of the first one's embedding, which is as large.
        is_elsewhere = name == "lm_head.weight" or (last_stage and weight in vision)
        if is_frozen_vision or (is_elsewhere and backend.pipeline_parallel > 1):
            continue
        experts = backend.expert_parallel if ".experts." in name else 1
        own = weight.numel() / (1 if weight in vision else backend.tensor_parallel * experts)
        own *= math.ceil(depth / backend.pipeline_parallel) / depth if weight in layers else 1
        parts["weights"] += size * own
        parts["reference"] += reference_size * own
        if weight.requires_grad:
            parts["gradients"] += 4 * own
            parts["optimiser"] += (12 if size < 4 else 8) * own * experts / replicas
    return parts
