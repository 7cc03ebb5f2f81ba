"""Brings requests into the cache, computing only what is not there: shared text, then prompts, then histories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.ops.attention import CausalAttention, Lengths
from vlm_rl.models.ops.recurrent import Scan, stacked, unstacked
from vlm_rl.models.packing import Pack, Packer, shared_prefixes
from vlm_rl.models.policy import FastPolicy
from vlm_rl.rollout.embedded.kv_cache import Cached, PagedCache
from vlm_rl.rollout.engine import Request
from vlm_rl.types import Prompt
from vlm_rl.utils.batching import runs_that_fit

_PACK_TOKENS = {"cpu": 1024, "cuda": 16384}
_KEYS_A_TOKEN = 8  # a pack's keys are gathered, so they are bounded too


@dataclass(eq=False, slots=True)
class Piece:
    """`tokens` extend `cached`, which follows `context`."""

    tokens: Prompt
    cached: Cached
    context: Cached | None = None
    hidden: Tensor | None = None  # what predicts the next token

    @property
    def keys(self) -> int:
        return len(self.tokens) + self.cached.length + (self.context.length if self.context else 0)


def prefill(
    requests: Sequence[Request],
    policy: FastPolicy,
    cache: PagedCache,
    shortcut: Callable[[Sequence[Piece]], bool] = lambda pieces: False,
) -> list[tuple[Cached, list[Piece]]]:
    """Each request's prompt, and each of its forks. The caller releases them.

    `shortcut` is offered the histories, and says whether it has computed them.
    """
    # What is kept is taken first, since making room for the rest may evict it.
    kept = [cache.kept.get(one.prompt) if all(fork.history for fork in one.forks) else None for one in requests]
    prompts = [Piece(Prompt(), cache.share(found.prompt)) if found else None for found in kept]
    pasts = [
        {history: cache.take(one.prompt, history) for history in dict.fromkeys(fork.history for fork in one.forks)}
        for one in requests
    ]
    missing = [one.prompt for one, prompt in zip(requests, prompts, strict=True) if not prompt]
    new = iter(_prompts(missing, policy, cache))
    filled = [prompt or next(new) for prompt in prompts]

    distinct: list[dict[Prompt, Piece]] = [{} for _ in requests]
    for prompt, own_pasts, pieces in zip(filled, pasts, distinct, strict=True):
        for history, found in own_pasts.items():
            past, cached = found or (Prompt(), Cached([], 0, prompt.cached.next_position, prompt.cached.states))
            pieces[history] = Piece(history.after(past), cached, prompt.cached, prompt.hidden)
    histories = [piece for pieces in distinct for piece in pieces.values() if piece.tokens]
    if histories and not shortcut(histories):
        _compute(histories, policy, cache)

    results = []
    for request, prompt, pieces in zip(requests, filled, distinct, strict=True):
        sources = (pieces[fork.history] for fork in request.forks)
        results.append((prompt.cached, [Piece(Prompt(), cache.fork(one.cached), hidden=one.hidden) for one in sources]))
        for piece in pieces.values():
            cache.release(piece.cached)
    return results


def _prompts(prompts: Sequence[Prompt], policy: FastPolicy, cache: PagedCache) -> list[Piece]:
    prefixes = shared_prefixes(prompts, policy.family.placeholder_ids)
    texts = {text: Piece(text, Cached()) for text in prefixes.values()}
    _compute(list(texts.values()), policy, cache)
    pieces = [
        Piece(prompt.after(text), cache.fork(texts[text].cached))
        if (text := prefixes.get(prompt))
        else Piece(prompt, Cached())
        for prompt in prompts
    ]
    for piece in texts.values():
        cache.release(piece.cached)
    _compute(pieces, policy, cache)
    return pieces


def _compute(pieces: Sequence[Piece], policy: FastPolicy, cache: PagedCache) -> None:
    most = _PACK_TOKENS[policy.device.type]

    def fits(run: list[Piece]) -> bool:
        return sum(len(one.tokens) for one in run) <= most and sum(one.keys for one in run) <= _KEYS_A_TOKEN * most

    for run in list(runs_that_fit(pieces, fits)):
        _compute_pack(run, policy, cache)


def _compute_pack(pieces: Sequence[Piece], policy: FastPolicy, cache: PagedCache) -> None:
    device, packer = policy.device, Packer(policy.family)
    queries = Lengths.of([len(piece.tokens) for piece in pieces], device)
    keys = Lengths.of([piece.keys for piece in pieces], device)
    ends, new_slots, all_slots = [], [], []
    for piece in pieces:
        cached = piece.cached
        places, cached.next_position = packer.append(piece.tokens, cached.next_position)
        cache.reserve(cached, len(places))
        cached.length += len(places)
        ends.append(places[-1])
        new_slots.append(cached.slots(cached.length - len(places)))
        all_slots += [sequence.slots() for sequence in (piece.context, cached) if sequence]
    written, read = (torch.from_numpy(np.concatenate(slots)).to(device) for slots in (new_slots, all_slots))
    packed = packer.finish([], device)
    attend = _IntoCache(pieces, cache, packed, (queries, keys), written, read)
    for piece, hidden in zip(pieces, policy.read(packed, attend)[ends], strict=True):
        piece.hidden = hidden
    policy.check_reached(attend.reached)


class _IntoCache:
    """The `attend` of a pack of pieces. It stores their keys, values and final states."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        cache: PagedCache,
        packed: Pack,
        lengths: tuple[Lengths, Lengths],
        written: Tensor,
        read: Tensor,
    ) -> None:
        self._sequences, self._pools = [piece.cached for piece in pieces], cache.pools
        self._lengths, self._written, self._read = lengths[0], written, read
        self._attention = CausalAttention(*lengths, packed.is_two_way)
        self.reached: set[int] = set()

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        self.reached.add(layer)
        pool = self._pools[layer].flatten(2, 3)
        pool.index_copy_(2, self._written, torch.stack([key, value]).transpose(1, 2))
        if len(self._read) > len(self._written):
            key, value = pool.index_select(2, self._read).transpose(1, 2)
        return self._attention(query, key, value, scale, window)

    def recur(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        self.reached.add(layer)
        output, after = scan(inputs, self._lengths, stacked([one.states.get(layer) for one in self._sequences]))
        for sequence, state in zip(self._sequences, unstacked(after), strict=True):
            sequence.states = {**sequence.states, layer: state}
        return output
