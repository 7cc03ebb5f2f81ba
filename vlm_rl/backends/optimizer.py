"""What the optimisers of all backends share: AdamW's parameter groups, clipping, and the learning-rate schedule."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlm_rl.settings import OptimSettings, Settings


class Rates(NamedTuple):
    actor: float
    critic: float


def build_adamw(
    actor: Iterable[Tensor], critic: Iterable[Tensor], settings: OptimSettings, embeddings: Collection[Tensor] = ()
) -> torch.optim.Optimizer:
    """The critic's weights have their own learning rate, and no weight decay."""
    groups = [
        {"params": list(actor), "is_critic": False, "weight_decay": settings.weight_decay},
        {"params": list(critic), "is_critic": True, "weight_decay": 0.0},
    ]
    betas = (settings.betas[0], settings.betas[1])
    if settings.name == "adamw_8bit":
        from vlm_rl.backends.adamw_8bit import AdamW8bitExceptEmbeddings

        return AdamW8bitExceptEmbeddings(groups, embeddings, betas=betas, eps=settings.eps)
    return torch.optim.AdamW(groups, betas=betas, eps=settings.eps, fused=True)


def prepare_step(
    groups: Sequence[dict[str, Any]],
    settings: OptimSettings,
    rates: Rates,
    critic_only: bool,
    norm_of: Callable[[list[Tensor]], Tensor | float],
    loss_scale: float = 1.0,
) -> float:
    """Sets the learning rates of `build_adamw`'s groups, and clips their gradients. Returns the norm before clipping.

    `norm_of` takes this rank's gradients, and gives the norm over all ranks. If that is not finite, take no step.
    """
    for group in groups:
        group["lr"] = rates.critic if group["is_critic"] else rates.actor
        if critic_only and not group["is_critic"]:
            for weight in group["params"]:
                weight.grad = None
    gradients = [weight.grad for group in groups for weight in group["params"] if weight.grad is not None]
    norm = float(norm_of(gradients)) / loss_scale
    clipping = settings.max_grad_norm / norm if settings.max_grad_norm < norm < math.inf else 1.0
    if gradients and clipping / loss_scale != 1:
        torch._foreach_mul_(gradients, clipping / loss_scale)
    return norm


def learning_rates(settings: Settings, step: int) -> Rates:
    """At `step`, counted from 1."""
    optim, scale = settings.optim, lr_scale(settings.optim, step, settings.trainer.total_steps)
    is_supervised = step <= settings.trainer.sft_steps or settings.algorithm.name == "sft"
    actor = optim.sft_lr if is_supervised and optim.sft_lr is not None else optim.lr
    return Rates(scale * actor, scale * optim.critic_lr)


def lr_scale(settings: OptimSettings, step: int, total_steps: int) -> float:
    """The share of the full rate at `step`, counted from 1. It has no state, so a resumed run needs none."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (total_steps - settings.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left[settings.schedule]
