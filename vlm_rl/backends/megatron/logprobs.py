"""Log-probs and entropy over a vocabulary that is split between ranks, which exchange a few numbers a token."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_rl.models.ops.logprobs import add_product, chunk_rows, float_matmul, logprobs_and_entropy


def split_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    temperature: float,
    group: Any,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `logprobs_and_entropy`, where `weight` and `bias` are this rank's rows. All ranks get the same results."""
    if group.size() == 1:
        return logprobs_and_entropy(hidden, weight, bias, targets, temperature, chunk)
    own = targets.view(len(hidden), -1) - group.rank() * len(weight)
    logprobs, entropy = _Split.apply(hidden, weight, bias, own, temperature, chunk or chunk_rows(weight), group)
    return logprobs.view_as(targets), entropy


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor, temperature: float) -> Tensor:
    logits = float_matmul(hidden, weight.T)
    return torch.add(bias, logits, alpha=1 / temperature, out=logits)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        temperature: float,
        chunk: int,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        columns = targets.clamp(0, len(weight) - 1)
        is_own = columns == targets
        # As if this rank's rows were the whole vocabulary: the log of the sum, the entropy, and the targets' logits.
        local = torch.empty(2 + targets.shape[1], len(hidden), device=hidden.device)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = _logits(hidden[rows], weight, bias, temperature)
            local[2:, rows] = logits.gather(1, columns[rows]).where(is_own[rows], 0).T
            local[0, rows] = logits.logsumexp(-1)
            log_p = logits.sub_(local[0, rows, None])
            local[1, rows] = -log_p.exp().mul_(log_p).sum(-1)
        everyone = [torch.empty_like(local) for _ in range(group.size())]
        dist.all_gather(everyone, local, group)
        stacked = torch.stack(everyone, dim=1)
        log_sums, entropies, target_logits = stacked[0], stacked[1], stacked[2:]
        log_sum, log_shares = log_sums.logsumexp(0), log_sums.log_softmax(0)
        # The chain rule: the entropy of which rank's token it is, and of which one of that rank's.
        entropy = (log_shares.exp() * (entropies - log_shares)).sum(0)
        context.save_for_backward(hidden, weight, bias, columns, is_own, log_sum, entropy)
        context.temperature, context.chunk, context.group = temperature, chunk, group
        return (target_logits.sum(1) - log_sum).T.contiguous(), entropy

    @staticmethod
    def backward(context: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, columns, is_own, log_sum, entropy = context.saved_tensors
        temperature, chunk = context.temperature, context.chunk
        hidden_grad, weight_grad = torch.empty_like(hidden, dtype=torch.float32), None
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            log_p = _logits(hidden[rows], weight, bias, temperature).sub_(log_sum[rows, None])
            # d logprob = onehot - p, and d entropy = -p (log p + entropy).
            upstream = logprob_grad[rows] / temperature
            factor = (log_p + entropy[rows, None]).mul_(entropy_grad[rows, None] / -temperature)
            factor.sub_(upstream.sum(1, keepdim=True))
            logit_grad = (
                log_p.exp_().mul_(factor).scatter_add_(1, columns[rows], upstream * is_own[rows]).to(hidden.dtype)
            )
            del log_p, factor
            hidden_grad[rows] = float_matmul(logit_grad, weight)
            if context.needs_input_grad[1]:
                weight_grad = add_product(weight_grad, logit_grad.T, hidden[rows])
        dist.all_reduce(hidden_grad, group=context.group)
        return hidden_grad, weight_grad, None, None, None, None, None
