"""Log-probs and entropy from hidden states, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor

from vlm_rl.models.ops import onednn

# Elements of the tokens x vocabulary matrix held at once.
CHUNK_ELEMENTS = {"cpu": 1 << 27, "cuda": 1 << 27}
_HEAD_SLICE = 1 << 14
_CACHED_ELEMENTS = 1 << 19
# Finite, so that a banned token's 0 x log 0 is 0.
_BANNED = -1e9


def vocabulary_bias(model_size: int, tokenizer_size: int, placeholder_ids: list[int]) -> Tensor:
    """Added to the logits in both the engine and the trainer. It bans placeholders and ids past the tokenizer."""
    bias = torch.zeros(model_size)
    bias[tokenizer_size:] = _BANNED
    bias[[id_ for id_ in placeholder_ids if id_ < model_size]] = _BANNED
    return bias


def float_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A 2-D or batched product whose result is not rounded to the inputs' precision, where the device can."""
    if left.is_cuda and left.dtype != torch.float32:
        return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=torch.float32)
    return (onednn.matmul if left.ndim == 2 else torch.bmm)(left, right).float()


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, temperature: float, chunk: int | None = None
) -> tuple[Tensor, Tensor]:
    """Of `softmax(hidden @ weight.T / temperature + bias)`, with gradients for `hidden` and `weight`.

    `targets` has one token id for each position, or a row of several. The log-probs have the same shape.
    """
    chunk = chunk or chunk_rows(weight)
    logprobs, entropy = _Chunked.apply(hidden, weight, bias, targets.view(len(hidden), -1), temperature, chunk)
    return logprobs.view_as(targets), entropy


def likeliest_tokens(hidden: Tensor, weight: Tensor, bias: Tensor, temperature: float, count: int) -> Tensor:
    """The ids of the `count` likeliest tokens at each position."""
    parts = hidden.split(chunk_rows(weight))
    return torch.cat([float_matmul(part, weight.T).div_(temperature).add_(bias).topk(count).indices for part in parts])


def chunk_rows(weight: Tensor) -> int:
    return max(1, CHUNK_ELEMENTS[weight.device.type] // len(weight))


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In float32, a slice at a time: a second matrix of the head's size would double the step's memory."""
    if total is None and not onednn.takes(left):  # which would first copy a transposed `left`
        return float_matmul(left, right)
    total = right.new_zeros(len(left), right.shape[1]) if total is None else total
    rows = _HEAD_SLICE // 16 if left.is_cpu else _HEAD_SLICE
    for start in range(0, len(total), rows):
        total[start : start + rows] += float_matmul(left[start : start + rows], right)
    return total


def _log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor, temperature: float) -> Tensor:
    logits = float_matmul(hidden, weight.T)
    for part in logits.split(_part_rows(logits)):
        torch.log_softmax(torch.add(bias, part, alpha=1 / temperature), -1, out=part)
    return logits


def _chunks(tokens: int, chunk: int) -> list[slice]:
    """The last, which is not computed twice, is a full one."""
    return [slice(max(stop - chunk, 0), stop) for stop in reversed(range(tokens, 0, -chunk))]


def _part_rows(matrix: Tensor) -> int:
    """Rows to work on at a time. On a CPU they fit its cache, and no second matrix is allocated."""
    return max(1, _CACHED_ELEMENTS // matrix.shape[1]) if matrix.is_cpu else len(matrix)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, temperature: float, chunk: int
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (torch.empty(shape, device=hidden.device) for shape in (targets.shape, len(hidden)))
        for rows in _chunks(len(hidden), chunk):
            log_p = _log_softmax(hidden[rows], weight, bias, temperature)
            logprobs[rows] = log_p.gather(1, targets[rows])
            entropy[rows] = -torch.cat([part.exp().mul_(part).sum(-1) for part in log_p.split(_part_rows(log_p))])
        # The last chunk is in memory anyway, so it is not computed again.
        context.save_for_backward(hidden, weight, bias, targets, entropy, log_p)
        context.temperature, context.chunk = temperature, chunk
        context.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(context: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy, last_log_p = context.saved_tensors
        temperature, chunk = context.temperature, context.chunk
        if logprob_grad is None:
            logprob_grad = entropy.new_zeros(targets.shape)
        hidden_grad, weight_grad = torch.empty_like(hidden), None
        for rows in _chunks(len(hidden), chunk):
            log_p = last_log_p if rows.stop == len(hidden) else _log_softmax(hidden[rows], weight, bias, temperature)
            # d logprob = onehot - p, and d entropy = -p (log p + entropy).
            upstream = logprob_grad[rows] / temperature
            size = _part_rows(log_p)
            for first in range(0, len(log_p), size):
                part, own = log_p[first : first + size], slice(first, first + size)
                factor = -upstream[own].sum(1, keepdim=True)
                if entropy_grad is not None:
                    scale = entropy_grad[rows][own, None] / -temperature
                    factor = (part + entropy[rows][own, None]).mul_(scale).add_(factor)
                part.exp_().mul_(factor)
            logit_grad = log_p.scatter_add_(1, targets[rows], upstream).to(hidden.dtype)
            del log_p, part, factor
            hidden_grad[rows] = onednn.matmul(logit_grad, weight)
            if context.needs_input_grad[1]:
                weight_grad = add_product(weight_grad, logit_grad.T, hidden[rows])
        return hidden_grad, weight_grad, None, None, None, None
