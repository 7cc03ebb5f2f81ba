"""What vLLM must be told, or spared, for each model family."""

import json
from typing import Any

import torch

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.models.families.gemma3 import Gemma3
from vlm_rl.models.families.internvl import InternVL
from vlm_rl.models.families.qwen_vl import QwenVL
from vlm_rl.models.policy import Policy
from vlm_rl.models.updates import is_tied
from vlm_rl.rollout.server.process import GRAPHED_SEQUENCES, SERVER_WORK_SHARE
from vlm_rl.rollout.server.weights import WeightBuckets, fused_lora_targets
from vlm_rl.settings import RolloutSettings

_SMALLEST_BATCH, _USUAL_BATCH = 2048, 8192  # vLLM's default tokens in one pass, on a small GPU and on an H100
_FEWEST_SEQUENCES = 8
_B200 = 10  # the major compute capability


class ServedWeights(WeightBuckets):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._is_gemma = isinstance(policy.family, Gemma3)

    def _served_name(self, name: str) -> str:
        """vLLM's SigLIP has the `vision_model` level, which transformers has dropped."""
        name = super()._served_name(name)
        if self._is_gemma and ".vision_model." not in name:
            return name.replace(".vision_tower.", ".vision_tower.vision_model.")
        return name


def served_class(family: ModelFamily) -> str:
    """The name of vLLM's class for the model."""
    return "InternS1ForConditionalGeneration" if isinstance(family, InternVL) else family.files.config.architectures[0]


def takes_raw_pixels(family: ModelFamily) -> bool:
    """Whether it is sent bytes, which its tower rescales and normalises."""
    return isinstance(family, QwenVL | Gemma3)


def family_flags(policy: Policy, dtype: str, on_gpu: bool) -> dict[str, Any]:
    family = policy.family
    assert isinstance(family, FastFamily)
    if family.recurrent_layers and dtype == "float32" and on_gpu:
        raise UserError(
            f"vLLM's GPU kernels cannot run the recurrent layers of {family.files.name} in float32: "
            "set model.dtype=bfloat16, or rollout=embedded"
        )
    flags: dict[str, Any] = {
        "mm-device-do-normalize": takes_raw_pixels(family),
        "disable-chunked-mm-input": family.images_see_both_ways,
    }
    if not is_tied(policy.model):
        # If the config ties them, vLLM does so when they are equal at its start, as its dummy weights are.
        flags["hf-overrides"] = json.dumps({"tie_word_embeddings": False})
    if isinstance(family, QwenVL):
        flags["mm-processor-kwargs"] = json.dumps({"do_resize": False})  # the trainer has done it
    if family.recurrent_layers:
        flags["mamba-ssm-cache-dtype"] = "float32"  # as the trainer's state is
        # A block is as large as a state: 500 tokens or more. By default a group shares only its prompt's whole blocks.
        flags["prefix-match-unit"] = 16
    if isinstance(family, InternVL):
        flags["limit-mm-per-prompt"] = json.dumps({"video": 0})  # or it sets memory aside for the longest clip
        # vLLM takes one tile for the largest image, and refuses an image that has more tokens than one pass.
        largest = (family.image_processor.max_patches + 1) * family.files.config.image_seq_length
        flags["max-num-batched-tokens"] = max(largest, _USUAL_BATCH) if largest > _SMALLEST_BATCH else None
    return flags


def lora_targets(text_config: Any, gpu: int | None) -> list[str]:
    """With LoRA on, the kernel for experts on a B200 fails unless they have room for an adapter too."""
    has_experts = getattr(text_config, "num_experts", 0)
    needs_room = has_experts and gpu is not None and torch.cuda.get_device_properties(gpu).major == _B200
    return [*fused_lora_targets(text_config), *(["experts"] if needs_room else [])]


def max_sequences(policy: Policy, rollout: RolloutSettings, gpu: int, share: float) -> int | None:
    """How many recurrent states the cache will hold. None leaves vLLM's default, for a model that has no state.

    vLLM does not start if its limit is above its cache's blocks. A state fills three, so the estimate may be rough.
    """
    if not (state_bytes := getattr(policy.family, "state_bytes", 0)):
        return None
    if rollout.kv_cache_mb:
        cache: float = rollout.tensor_parallel * rollout.kv_cache_mb << 20
    else:
        memory = rollout.tensor_parallel * torch.cuda.get_device_properties(gpu).total_memory
        weights = sum(weight.numel() for weight in policy.model.parameters()) * 2  # float32 is refused
        cache = (share - SERVER_WORK_SHARE) * memory - weights
    return max(_FEWEST_SEQUENCES, min(int(cache // state_bytes), GRAPHED_SEQUENCES))
