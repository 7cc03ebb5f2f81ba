"""Choosing the next token. Each sequence brings its own random numbers, so batching does not change samples."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_rl.rollout.engine import Completion, SampleRequest
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import SamplingSettings

_BLOCK = 128  # tokens of the vocabulary


class Replies:
    """Every sample's tokens so far, on the device, so that adding one never waits for the host.

    A reply that has ended may be given up to `overrun` more tokens, which do not count.
    """

    def __init__(self, sampling: SamplingSettings, bias: Tensor, stop_ids: Tensor, overrun: int) -> None:
        self._sampling, self._bias, self._stop_ids = sampling, bias, stop_ids
        self._overrun, self._free = overrun, list[int]()
        self._draws, self._logprobs = torch.zeros(2, 0, 0, dtype=torch.float32, device=bias.device)
        self._tokens = torch.zeros_like(self._draws, dtype=torch.long)
        self._lengths, self._counts = self._tokens.new_zeros(2, 0)  # a stop token cuts the length

    def add(self, samples: Sequence[SampleRequest]) -> list[int]:
        """The rows that they get."""
        limits, (count, width) = [sample.max_new_tokens for sample in samples], self._draws.shape
        more, wider = max(len(samples) - len(self._free), 0), max(max(limits) + self._overrun - width, 0)
        if more or wider:
            tables, columns = (self._draws, self._tokens, self._logprobs), (self._lengths, self._counts)
            self._draws, self._tokens, self._logprobs = (F.pad(table, (0, wider, 0, more)) for table in tables)
            self._lengths, self._counts = (F.pad(column, (0, more)) for column in columns)
        free = [*self._free, *range(count, count + more)]
        rows, self._free = free[: len(samples)], free[len(samples) :]
        self._draws[rows] = torch.stack([random_draws(sample.seed, width + wider) for sample in samples]).to(
            self._draws
        )
        self._lengths[rows], self._counts[rows] = self._lengths.new_tensor(limits), 0
        return rows

    def remove(self, rows: Sequence[int]) -> None:
        self._free += rows

    def end_at_strings(self, rows: Tensor, stops: StopStrings, added: int) -> None:
        """Look at each row's latest `added` tokens. This waits for the device."""
        counts, lengths = self._counts[rows], self._lengths[rows].tolist()
        places = (counts[:, None] + torch.arange(-added - stops.reach, 0, device=rows.device)).clamp_(min=0)
        tails = self._tokens[rows[:, None], places].tolist()
        for place, (tail, count) in enumerate(zip(tails, counts.tolist(), strict=True)):
            tail = tail[-count:]
            if end := stops.end_in(tail, len(tail) - added):
                lengths[place] = min(lengths[place], count - len(tail) + end)
        self._lengths[rows] = self._lengths.new_tensor(lengths)

    def sample(self, rows: Tensor, logits: Tensor) -> None:
        counts, lengths = self._counts[rows], self._lengths[rows]
        tokens, logprobs = choose_tokens(logits, self._bias, self._draws[rows, counts], self._sampling)
        self._tokens[rows, counts], self._logprobs[rows, counts] = tokens, logprobs
        self._counts[rows] = counts + 1
        stopped = (tokens[:, None] == self._stop_ids).any(1)
        self._lengths[rows] = torch.where(stopped, lengths.minimum(counts + 1), lengths)

    def so_far(self, rows: Sequence[int]) -> list[tuple[int, ...]]:
        tokens, counts = (column[list(rows)].tolist() for column in (self._tokens, self._counts))
        return [tuple(own[:count]) for own, count in zip(tokens, counts, strict=True)]

    def last_tokens(self, rows: Tensor) -> Tensor:
        return self._tokens[rows, self._counts[rows] - 1]

    def have_ended(self, rows: Tensor) -> list[bool]:
        return (self._lengths[rows] <= self._counts[rows]).tolist()

    def most_left(self, rows: Tensor) -> int:
        return int((self._lengths[rows] - self._counts[rows]).max())

    def completions(self, rows: Sequence[int]) -> list[Completion]:
        columns = (column[list(rows)].tolist() for column in (self._tokens, self._logprobs, self._lengths))
        return [
            Completion(tuple(tokens[:length]), tuple(logprobs[:length]))
            for tokens, logprobs, length in zip(*columns, strict=True)
        ]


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
    """[rows, 1]: the first index at which the running sum passes each row's draw."""
    if p.is_cpu or p.shape[1] <= _BLOCK:
        return _first_above(p, p.cumsum(-1), draws[:, None])
    return _invert_cdf_by_blocks(p, draws)


def _invert_cdf_by_blocks(p: Tensor, draws: Tensor) -> Tensor:
    """A GPU is slow at one long running sum, so this finds the block first, and then the place in it."""
    blocks = F.pad(p, (0, -p.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    sums = blocks.sum(-1)
    cdf = sums.cumsum(-1)
    block = _first_above(sums, cdf, draws[:, None])
    left_over = 1 - (cdf.gather(1, block) - draws[:, None] * cdf[:, -1:]) / sums.gather(1, block)
    inside = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + _first_above(inside, inside.cumsum(-1), left_over.clamp_(min=0))


def _first_above(p: Tensor, cdf: Tensor, shares: Tensor) -> Tensor:
    index = torch.searchsorted(cdf, shares * cdf[:, -1:], right=True).clamp_(max=p.shape[1] - 1)
    # Rounding in the sum must never pick a token that has no probability.
    is_possible = p.gather(1, index) > 0
    return index if p.is_cpu and is_possible.all() else torch.where(is_possible, index, p.argmax(-1, keepdim=True))
