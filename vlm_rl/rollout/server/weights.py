"""The trainer's weights in buckets that a server can load."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vlm_rl.models.parts import is_adapter
from vlm_rl.models.policy import Policy
from vlm_rl.models.weights import NamedTensors, WeightSource, stored_names

Bucket = dict[str, Tensor]
Adapter = tuple[dict[str, Any], Bucket]  # peft's config and tensors

_BUCKET_BYTES = 512 << 20
_DECODER_LAYER = re.compile(r"model\.model\.(language|text)_model\.layers\.")
# Servers fuse these, and want an adapter for each if one has any.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_NAMES = {part: fused for fused, parts in _FUSED.items() for part in parts}


def fused_lora_targets(text_config: Any) -> list[str]:
    """The decoder's layers that a server adapts, under the server's names."""
    has_mlp = not getattr(text_config, "num_experts", 0) or hasattr(text_config, "shared_expert_intermediate_size")
    targets = ["qkv_proj", "o_proj", *(["gate_up_proj", "down_proj"] if has_mlp else [])]
    is_recurrent = "linear_attention" in (getattr(text_config, "layer_types", None) or ())
    return [*targets, "in_proj_qkvz", "in_proj_ba", "out_proj"] if is_recurrent else targets


class WeightBuckets:
    """The decoder's LoRA stays an adapter, since merging into bfloat16 rounds small updates away.

    Servers support adapters only in the decoder's projections, so those of other layers are merged.
    """

    def __init__(self, policy: Policy) -> None:
        self._weights = {name: weight for name, weight in stored_names(policy).items() if name.startswith("model.")}
        layers = {name: layer for name, layer in policy.named_modules() if hasattr(layer, "lora_A")}
        targets = fused_lora_targets(policy.family.text_config)
        self._adapted = {
            name: layer for name, layer in layers.items() if _DECODER_LAYER.match(name) and _fused_leaf(name) in targets
        }
        # transformers holds experts as [expert, out, in]. Servers expect them as the family's checkpoints have them.
        self._transposes_experts = policy.family.files.config.model_type == "qwen3_vl_moe"
        self._merged = {f"{name}.weight": layer for name, layer in layers.items() if name not in self._adapted}
        self._layers: dict[str, list[str]] = defaultdict(list)
        for name in self._weights:
            if not is_adapter(name):
                self._layers[_served_layer(name)].append(name)
        self.rank: int = max((layer.r["default"] for layer in self._adapted.values()), default=0)

    def buckets(self, source: WeightSource, frozen_too: bool) -> Iterator[Bucket]:
        bucket: Bucket = {}
        size, layer = 0, ""
        for name, tensor in self._tensors(source, frozen_too):
            if bucket and size + tensor.nbytes > _BUCKET_BYTES and _served_layer(name) != layer:
                yield bucket
                bucket, size = {}, 0
            layer = _served_layer(name)
            if self._transposes_experts and ".experts." in name:
                tensor = tensor.transpose(1, 2)
            bucket[self._served_name(name)] = tensor.clone(memory_format=torch.contiguous_format)
            size += tensor.nbytes
        if bucket:
            yield bucket

    def adapter(self, source: WeightSource) -> Adapter:
        tensors = dict(source.weights([name for layer in self._adapted for name in _factors(layer)]))
        for layer in self._adapted:
            parent = layer.rpartition(".")[0]
            like = tensors[_factors(layer)[0]]
            for partner in (f"{parent}.{other}" for other in _FUSED.get(_fused_leaf(layer), ())):
                if partner not in self._adapted:
                    zeros = (torch.zeros_like(like), like.new_zeros(len(self._weights[f"{partner}.weight"]), self.rank))
                    tensors.update(zip(_factors(partner), zeros, strict=True))
        config = {
            "peft_type": "LORA",
            "r": self.rank,
            "lora_alpha": next(iter(self._adapted.values())).lora_alpha["default"],
            "target_modules": sorted({name.split(".")[-4] for name in tensors}),
        }
        return config, {
            self._served_name(name).replace(".default", ""): tensor.to("cpu", copy=True)
            for name, tensor in tensors.items()
        }

    def _served_name(self, name: str) -> str:
        """Return the name that transformers uses."""
        return name.removeprefix("model.")

    def _tensors(self, source: WeightSource, frozen_too: bool) -> NamedTensors:
        names = []
        for layer in self._layers.values():
            if frozen_too or any(name in self._merged or self._weights[name].requires_grad for name in layer):
                for name in layer:
                    names += [name, *(_factors(name.removesuffix(".weight")) if name in self._merged else ())]
        stream = source.weights(names)
        for name, tensor in stream:
            if name in self._merged:
                (_, down), (_, up) = next(stream), next(stream)
                tensor = (tensor + self._merged[name].scaling["default"] * up.float() @ down.float()).to(tensor.dtype)
            yield name, tensor


def _factors(layer: str) -> list[str]:
    return [f"{layer}.lora_{factor}.default.weight" for factor in "AB"]


def _served_layer(name: str) -> str:
    """A layer must be sent complete in one bucket. vLLM silently corrupts a layer if it gets only a part."""
    module = name.rpartition(".")[0]
    return f"{module.rpartition('.')[0]}.{_fused_leaf(module)}"


def _fused_leaf(module: str) -> str:
    leaf = module.rpartition(".")[2]
    return _FUSED_NAMES.get(leaf, leaf)
