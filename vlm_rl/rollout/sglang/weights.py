"""The trainer's weights in the names and layouts that SGLang loads."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vlm_rl.models.parts import is_adapter
from vlm_rl.models.policy import Policy
from vlm_rl.models.weights import NamedTensors, WeightSource, stored_names

Bucket = dict[str, Tensor]

_BUCKET_BYTES = 512 << 20
_ADAPTABLE = r"model\.model\.(?:language|text)_model\.layers\.\d+\.(?:%s)\.\w+_proj"
# The server fuses these, and wants an adapter for each if one has any.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class ServedWeights:
    """The decoder's LoRA stays an adapter, since merging into bfloat16 rounds small updates away.

    SGLang adapts nothing else, so the other layers are merged.
    """

    def __init__(self, policy: Policy) -> None:
        self._weights = {name: weight for name, weight in stored_names(policy).items() if name.startswith("model.")}
        layers = {name: layer for name, layer in policy.named_modules() if hasattr(layer, "lora_A")}
        adaptable = _ADAPTABLE % ("self_attn" if getattr(policy.family.text_config, "num_experts", 0) else r"\w+")
        self._adapted = {name: layer for name, layer in layers.items() if re.fullmatch(adaptable, name)}
        self._merged = {f"{name}.weight": layer for name, layer in layers.items() if name not in self._adapted}
        self.rank: int = max((layer.r["default"] for layer in self._adapted.values()), default=0)

    def buckets(self, source: WeightSource, frozen_too: bool) -> Iterator[Bucket]:
        bucket: Bucket = {}
        size = 0
        for name, tensor in self._tensors(source, frozen_too):
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = {}, 0
            if ".experts." in name:  # transformers holds them as [expert, out, in]
                tensor = tensor.transpose(1, 2)
            bucket[_served_name(name)] = tensor.clone(memory_format=torch.contiguous_format)
            size += tensor.nbytes
        if bucket:
            yield bucket

    def adapter(self, source: WeightSource) -> tuple[dict[str, Any], Bucket]:
        """peft's config and tensors."""
        tensors = dict(source.weights([name for layer in self._adapted for name in _factors(layer)]))
        for layer in self._adapted:
            parent, _, leaf = layer.rpartition(".")
            like = tensors[_factors(layer)[0]]
            for partner in (f"{parent}.{other}" for fused in _FUSED if leaf in fused for other in fused):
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
            _served_name(name).replace(".default", ""): tensor.to("cpu", copy=True) for name, tensor in tensors.items()
        }

    def _tensors(self, source: WeightSource, frozen_too: bool) -> NamedTensors:
        names = []
        for name, weight in self._weights.items():
            if name in self._merged:
                names += [name, *_factors(name.removesuffix(".weight"))]
            elif not is_adapter(name) and (frozen_too or weight.requires_grad):
                names.append(name)
        stream = source.weights(names)
        for name, tensor in stream:
            if name in self._merged:
                (_, down), (_, up) = next(stream), next(stream)
                tensor = (tensor + self._merged[name].scaling["default"] * up.float() @ down.float()).to(tensor.dtype)
            yield name, tensor


def _factors(layer: str) -> list[str]:
    return [f"{layer}.lora_{factor}.default.weight" for factor in "AB"]


def _served_name(name: str) -> str:
    """The spelling of Qwen2-VL's checkpoints, which every Qwen takes. An unknown name would be skipped silently."""
    return name.removeprefix("model.").replace("model.visual.", "visual.").replace(".language_model.", ".")
