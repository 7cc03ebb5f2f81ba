"""Megatron's DDP and distributed optimiser, taking the same steps as `MasterAdamW`."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from vlm_rl.backends.megatron.stage import Stage
from vlm_rl.settings import OptimSettings


@dataclass(frozen=True, slots=True)
class Shard:
    """The run of a flattened parameter that this rank steps."""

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
    def step(self, lr_scale: float, critic_only: bool) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite, nothing has changed."""
        finalize_model_grads([self._model])
        self._optimizer.prepare_grads()
        for group in self._optimizer.param_groups:
            group["lr"] = lr_scale * (self._settings.critic_lr if group["is_critic"] else self._settings.lr)
            if critic_only and not group["is_critic"]:
                for master in group["params"]:
                    master.grad = None
        norm = float(self._optimizer.get_grad_norm())
        if math.isfinite(norm):
            gradients = [shard.master.grad for shard in self.shards.values() if shard.master.grad is not None]
            if gradients and norm > self._settings.max_grad_norm:
                torch._foreach_mul_(gradients, self._settings.max_grad_norm / norm)
            self._optimizer.step_with_ready_grads()
        self._model.zero_grad_buffer()
        return norm

    def _use_torch_adam(self, optimizer: Any) -> None:
        """Megatron would take TransformerEngine's if it could, which counts the steps that a weight sat out."""
        settings, head = self._settings, self._model.module.value_head
        groups = [
            {"params": [], "is_critic": False, "weight_decay": settings.weight_decay},
            {"params": [], "is_critic": True, "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW(groups, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps, fused=True)
        critic = set(head.parameters() if head else ())
        weights = chain(*optimizer.model_fp32_groups, *optimizer.model_float16_groups)
        masters = chain(*optimizer.shard_fp32_groups, *optimizer.shard_fp32_from_float16_groups)
        for weight, master in zip(weights, masters, strict=True):
            run = optimizer._get_model_param_range_map(weight)["param"]
            adam.param_groups[weight in critic]["params"].append(master)
            self.shards[weight] = Shard(slice(run.start, run.end), master, adam.state[master])
        optimizer.optimizer = adam


def data_parallel(stage: Stage) -> DistributedDataParallel:
    """Gradients are reduced once, at the step: overlapping it needs a gradient for every weight from every pack."""
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    return DistributedDataParallel(stage.config, config, stage)
