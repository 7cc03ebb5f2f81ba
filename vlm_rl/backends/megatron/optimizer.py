"""Megatron's DDP and distributed optimiser, taking the same steps as `MasterAdamW`."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from vlm_rl.backends.megatron.stage import PipelineStage
from vlm_rl.backends.optimizer import Rates, build_adamw, prepare_step
from vlm_rl.settings import OptimSettings


@dataclass(frozen=True, slots=True)
class Shard:
    """The range of a flattened parameter that this rank updates."""

    run: slice
    master: Tensor  # float32
    state: dict[str, Tensor]  # Adam's own; empty before the first step


class ShardedAdamW:
    """Replicas each keep a share of the master weights and moments."""

    @torch.no_grad()
    def __init__(self, model: DistributedDataParallel, settings: OptimSettings) -> None:
        self._model, self._settings = model, settings
        config = OptimizerConfig(
            lr=settings.lr,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._optimizer = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
        self.shards: dict[Tensor, Shard] = {}
        for optimizer in self._optimizer.chained_optimizers:  # experts have their own
            self._use_torch_adam(optimizer)

    @torch.no_grad()
    def step(self, rates: Rates, critic_only: bool) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite, nothing has changed."""
        finalize_model_grads([self._model])
        optimizer = self._optimizer
        optimizer.prepare_grads()
        norm = prepare_step(
            optimizer.param_groups, self._settings, rates, critic_only, lambda _: optimizer.get_grad_norm()
        )
        if math.isfinite(norm):
            optimizer.step_with_ready_grads()
        self._model.zero_grad_buffer()
        return norm

    def _use_torch_adam(self, optimizer: Any) -> None:
        """Megatron prefers TransformerEngine's Adam, which also counts the steps in which a weight had no gradient."""
        head = self._model.module.value_head
        of_critic = set(head.parameters() if head else ())
        weights = chain(*optimizer.model_fp32_groups, *optimizer.model_float16_groups)
        shards = chain(*optimizer.shard_fp32_groups, *optimizer.shard_fp32_from_float16_groups)
        masters = dict(zip(weights, shards, strict=True))
        actor = [master for weight, master in masters.items() if weight not in of_critic]
        critic = [master for weight, master in masters.items() if weight in of_critic]
        optimizer.optimizer = adam = build_adamw(actor, critic, self._settings)
        for weight, master in masters.items():
            run = optimizer._get_model_param_range_map(weight)["param"]
            self.shards[weight] = Shard(slice(run.start, run.end), master, adam.state[master])


def data_parallel(stage: PipelineStage) -> DistributedDataParallel:
    """Gradients are reduced once, at the step: overlapping it needs a gradient for every weight from every pack."""
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    return DistributedDataParallel(stage.config, config, stage)
