"""Loss terms, one value per token. A policy loss also returns how far each token was held back, from 0 to 1."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp, and sums of it, finite in float32


def ratio_of(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs - other_logprobs).clamp(max=MAX_LOG_RATIO).exp()


def episode_ratio(logprobs: Tensor, old_logprobs: Tensor, episode_index: Tensor, num_episodes: int) -> Tensor:
    """GSPO's ratio: each token takes its episode's geometric mean as value, and keeps its own gradient."""
    log_ratio = (logprobs - old_logprobs).detach()
    mean = log_ratio.new_zeros(num_episodes).scatter_reduce(0, episode_index, log_ratio, "mean", include_self=False)
    return ratio_of(logprobs - logprobs.detach(), -mean[episode_index])


def clip_loss(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """`dual_clip` (Ye et al. 2020) also caps the ratio where the advantage is negative, which clipping leaves free."""
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    held = clipped > plain
    if dual_clip is not None:
        capped = (advantages < 0) & (ratio > dual_clip)
        clipped, held = torch.where(capped, -advantages * dual_clip, clipped), held | capped
    return torch.where(held, clipped, plain), held


def cispo_loss(ratio: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    weight = ratio.detach().clamp(1 - low, 1 + high)
    return -weight * advantages * logprobs, weight != ratio


def sapo_loss(ratio: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float) -> tuple[Tensor, Tensor]:
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    gate = torch.sigmoid(tau * (ratio - 1))
    return -4 / tau * gate * advantages, 1 - 4 * gate * (1 - gate)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is not None:
        error = torch.maximum(error, (values.clamp(old_values - clip, old_values + clip) - returns).square())
    return error / 2


def kl(logprobs: Tensor, other_logprobs: Tensor, estimator: str) -> Tensor:
    """An estimate of KL(policy || other) from the policy's own samples."""
    log_ratio = other_logprobs - logprobs
    if estimator == "k1":
        return -log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
