"""A job as the planner sees it: its settings, its hardware, its longest episode and its model's shapes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vlm_rl.check.plan.activations import Stack, decoder_stack, feature_bytes, key_bytes, tower_stack
from vlm_rl.check.worst_case import EpisodeSize, evaluation_rows
from vlm_rl.job.memory import Shapes, count, estimate, shapes_of, sharded_weights
from vlm_rl.models.families.base import FastFamily, ModelFamily
from vlm_rl.models.policy import _GPU_BATCH_TOKENS
from vlm_rl.models.vision_cache import HOST_MULTIPLE
from vlm_rl.settings import Settings

MemoryUse = dict[str, float]  # bytes, by what they are used for


def count_trained(weights: Iterable[Tensor]) -> int:
    return count(weight for weight in weights if weight.requires_grad)


def largest(weights: Iterable[Tensor]) -> int:
    return max((weight.numel() for weight in weights), default=0)


@dataclass(frozen=True)
class Job:
    """A job with no `gpu_bytes` runs on the CPU."""

    settings: Settings
    family: ModelFamily
    dtype: str
    episode: EpisodeSize
    ranks: int
    gpu_bytes: int = 0
    frozen: Sequence[ModelFamily] = ()  # unsharded models on every rank, such as a teacher

    @property
    def size(self) -> int:
        """The bytes of one tensor element."""
        return getattr(torch, self.dtype).itemsize

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_bytes else "cpu"

    @property
    def is_embedded(self) -> bool:
        return self.settings.rollout.name == "embedded"

    @property
    def is_megatron(self) -> bool:
        return self.settings.backend.name == "megatron"

    @property
    def own_groups(self) -> int:
        return math.ceil(self.settings.trainer.groups_per_batch / self.ranks)

    @property
    def evaluation_rows(self) -> int:
        return min(evaluation_rows(self.settings, self.ranks, bool(self.gpu_bytes)), self.episode.rows)

    @cached_property
    def model(self) -> Shapes:
        return shapes_of(self.family.files.config, self.settings.model)

    @cached_property
    def model_bytes(self) -> int:
        return self.size * count(self.model.weights - self.model.adapters)

    @cached_property
    def dequantized_bytes(self) -> int:
        """A 4-bit layer is expanded for each product with many rows."""
        return self.size * largest(self.model.quantized)

    @property
    def decoder(self) -> Stack:
        return decoder_stack(self.model, self.family, self.size)

    @property
    def tower(self) -> Stack:
        return tower_stack(self.model, self.family, self.size)

    @property
    def feature_bytes(self) -> int:
        return feature_bytes(self.family, self.size)

    @property
    def episode_key_bytes(self) -> int:
        """The bytes of the KV cache for one whole episode."""
        tokens = self.episode.prompt + self.episode.branch
        return tokens * self.decoder.depth * key_bytes(self.family.text_config, self.size)

    @cached_property
    def sharded(self) -> set[Tensor]:
        return sharded_weights(self.model, self.settings, self.ranks)

    @property
    def share(self) -> float:
        """The fraction of each sharded weight that one rank holds."""
        return 1 / (self.settings.backend.shard_size or self.ranks)

    @cached_property
    def units(self) -> tuple[set[Tensor], set[Tensor]]:
        """The weights that FSDP gathers together: those of the largest layer, and those outside the layers."""
        layers = self.model.layers if isinstance(self.family, FastFamily) else []
        each = [self.sharded & layer for layer in layers]
        return max(each, key=count, default=set()), self.sharded.difference(*each)

    def state(self, last_stage: bool = False) -> dict[str, int]:
        return self._states[-1 if last_stage else 0]

    @cached_property
    def _states(self) -> list[dict[str, int]]:
        stages = (False, True)[: self.settings.backend.pipeline_parallel]
        return [estimate(self.family.files.config, self.settings, self.ranks, self.dtype, last) for last in stages]

    def resident(self, last_stage: bool = False) -> MemoryUse:
        """The memory that stays on the device between updates. Only Megatron keeps its gradient buffer."""
        names = ("weights", "reference", "optimiser", *(["gradients"] if self.is_megatron else []))
        inference = self.settings.model.for_inference()
        others = sum(count(shapes_of(one.files.config, inference).weights) for one in self.frozen)
        usage: MemoryUse = {name: self.state(last_stage).get(name, 0) for name in names}
        return usage | {"other models": self.size * others, "image features": self._feature_cache()}

    def encoding(self, image_tokens: float) -> float:
        """The peak memory of the vision tower's forward passes without gradients."""
        at_once = _GPU_BATCH_TOKENS if self.gpu_bytes else 0
        return self.tower.forward * min(image_tokens, max(at_once, self.episode.largest_image))

    @property
    def host_features(self) -> float:
        """The bytes of one step's image features that the GPU's cache has no room for."""
        cap = self.settings.model.vision_cache_mb << 20
        is_cached = self.gpu_bytes and isinstance(self.family, FastFamily)
        return min(max(self.own_groups * self._group_features - cap, 0), HOST_MULTIPLE * cap) if is_cached else 0

    @property
    def _group_features(self) -> float:
        images = self.episode.prompt_images + self.settings.algorithm.group_size * self.episode.observation_images
        return self.feature_bytes * images

    def _feature_cache(self) -> float:
        """A trainable tower's features are dropped at each step. The reference's tower then has its own cache."""
        if not isinstance(self.family, FastFamily):
            return 0
        episode, model, algorithm = self.episode, self.settings.model, self.settings.algorithm
        rows = [episode.rows]
        if model.train_projector or not model.freeze_vision:
            evaluated = self.settings.eval.num_episodes if self.is_embedded else 0
            rows = [self.own_groups + (evaluated if evaluated >= 0 else episode.rows), *rows * algorithm.has_reference]
        return sum(min(model.vision_cache_mb << 20, number * self._group_features) for number in rows)
