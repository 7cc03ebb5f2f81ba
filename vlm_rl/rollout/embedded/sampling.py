"""Choosing the next token. Each sequence brings its own random numbers, so batching does not change samples."""

import numpy as np
import torch
from torch import Tensor

from vlm_rl.settings import SamplingSettings


def random_draws(seed: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).random(count, dtype=np.float32))


def choose_tokens(logits: Tensor, bias: Tensor, draws: Tensor, sampling: SamplingSettings) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-prob before top-k and top-p: the one that the trainer computes."""
    log_p = torch.add(bias, logits, alpha=1 / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = log_p.argmax(-1, keepdim=True)
    elif sampling.top_k or sampling.top_p < 1:
        top, candidates = log_p.topk(min(sampling.top_k or len(bias), len(bias)))
        p = top.softmax(-1)
        if sampling.top_p < 1:
            p = p.masked_fill(p.cumsum(-1) - p >= sampling.top_p, 0)
        tokens = candidates.gather(1, _invert_cdf(p, draws))
    else:
        tokens = _invert_cdf(log_p.exp(), draws)
    return tokens[:, 0], log_p.gather(1, tokens)[:, 0]


def _invert_cdf(p: Tensor, draws: Tensor) -> Tensor:
    cdf = p.cumsum(-1)
    index = torch.searchsorted(cdf, draws[:, None] * cdf[:, -1:], right=True).clamp_(max=p.shape[1] - 1)
    # Rounding in the sum must never pick a token that has no probability.
    return torch.where(p.gather(1, index) > 0, index, p.argmax(-1, keepdim=True))
