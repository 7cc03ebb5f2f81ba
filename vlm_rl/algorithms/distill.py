"""On-policy distillation: the reverse KL to a teacher, on the policy's own samples."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlm_rl.algorithms.batch import TokenBatch
from vlm_rl.algorithms.policy_losses import Loss, clip

_LEAST_MASS = 1e-6  # below this, float32 cannot tell what the likeliest tokens leave
_ROUNDING = 1e-5


def distill(
    batch: TokenBatch,
    clip_epsilon: float,
    clip_epsilon_high: float | None = None,
    dual_clip: float | None = None,
    teacher_coef: float = 1.0,
    teacher_gamma: float | None = None,
) -> Loss:
    """The KL is exact over the teacher's likeliest tokens. The rest is subtracted from the sampled token's advantage.

    A token also decides which text follows, so with `teacher_gamma` its advantage includes the KL of that text.
    """
    log_ratio = batch.old_logprobs - batch.views["teacher"]
    exact, sampled = _split_kl(batch, log_ratio)
    cost = sampled
    if teacher_gamma and batch.group_kl is not None:
        excess = (exact.detach() + sampled - batch.group_kl).nan_to_num(0.0)
        cost = sampled + _discounted_sums(excess, batch.episode_index, teacher_gamma) - excess
    taught = replace(batch, advantages=batch.advantages - teacher_coef * cost)
    loss, metrics = clip(taught, clip_epsilon, clip_epsilon_high, dual_clip)
    return loss + teacher_coef * exact, metrics | {"distill/kl": log_ratio}


def group_kl(log_ratios: Sequence[Tensor]) -> Tensor:
    """For each token of a group's episodes, the mean log-ratio of the other episodes. NaN if there is no other."""
    sums, counts = torch.stack([one.sum() for one in log_ratios]), torch.tensor([len(one) for one in log_ratios])
    return ((sums.sum() - sums) / (counts.sum() - counts)).repeat_interleave(counts)


def _discounted_sums(values: Tensor, episode_index: Tensor, gamma: float) -> Tensor:
    """From each token to the end of its episode. Each pass doubles the number of tokens that a sum covers."""
    sums, span = values.clone(), 1
    while span < len(values):
        sums[:-span] += gamma**span * sums[span:] * (episode_index[span:] == episode_index[:-span])
        span *= 2
    return sums


def _split_kl(batch: TokenBatch, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """The KL with all the other tokens counted as one, and a sample of the KL within those other tokens."""
    if batch.top_logprobs is None or batch.teacher_top_logprobs is None:
        return torch.zeros_like(log_ratio), log_ratio
    is_known = batch.teacher_top_logprobs.isfinite()
    own, theirs = batch.top_logprobs, batch.teacher_top_logprobs.where(is_known, 0)
    own_rest, their_rest = ((1 - (one.exp() * is_known).sum(1)).clamp(min=_LEAST_MASS) for one in (own, theirs))
    rest_log_ratio = own_rest.log() - their_rest.log()
    exact = (own.exp() * (own - theirs) * is_known).sum(1) + own_rest * rest_log_ratio
    is_in_rest = batch.views["teacher"] < theirs.amin(1) - _ROUNDING
    return exact, (log_ratio - rest_log_ratio.detach()) * is_in_rest
