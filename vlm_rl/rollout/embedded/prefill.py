"""Brings requests into the cache, computing only what follows the longest prefix that is there already."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vlm_rl.models.families.base import FastFamily
from vlm_rl.models.ops.attention import CausalAttention, Lengths
from vlm_rl.models.ops.recurrent import Scan, stacked, unstacked
from vlm_rl.models.packing import Pack, Packer
from vlm_rl.models.policy import FastPolicy
from vlm_rl.models.prefix_tree import Node, PrefixTree, Symbols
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
    unstable_tokens: int | None = None  # as in its `SampleRequest`

    @property
    def keys(self) -> int:
        return len(self.tokens) + self.cached.length + (self.context.length if self.context else 0)


class Prefill:
    """`shortcut` is offered the pieces of histories, and says whether it has computed them."""

    def __init__(self, policy: FastPolicy, cache: PagedCache, shortcut: Callable[[Sequence[Piece]], bool]) -> None:
        self._policy, self._family, self._cache, self._shortcut = policy, policy.family, cache, shortcut

    def __call__(self, requests: Sequence[Request]) -> list[tuple[Symbols, Cached, list[Piece]]]:
        """Each request's prompt, and each of its samples. The caller releases them."""
        cache = self._cache
        symbols = [Symbols.of(request.prompt, self._family.placeholder_ids) for request in requests]
        # What is kept is taken first, since making room for the rest may evict it.
        prompts = [self._kept_prompt(request, tokens) for request, tokens in zip(requests, symbols, strict=True)]
        pasts = [
            {
                history: self._kept_history(request.prompt, history)
                for history in dict.fromkeys(sample.history for sample in request.samples)
            }
            for request in requests
        ]
        self._compute_trees(prompts)
        histories: list[list[Piece]] = []
        for request, tokens, prompt, past in zip(requests, symbols, prompts, pasts, strict=True):
            cache.keep(tokens, prompt.cached)
            start = Cached([], 0, prompt.cached.next_position, prompt.cached.states)
            sources = [past[sample.history] or Piece(sample.history, start) for sample in request.samples]
            histories.append(
                [
                    Piece(one.tokens, cache.share(one.cached), prompt.cached, prompt.hidden, sample.unstable_tokens)
                    for one, sample in zip(sources, request.samples, strict=True)
                ]
            )
            for piece in filter(None, past.values()):
                cache.release(piece.cached)
        self._compute_histories([piece for pieces in histories for piece in pieces if piece.tokens])
        return list(zip(symbols, (prompt.cached for prompt in prompts), histories, strict=True))

    def _kept_prompt(self, request: Request, tokens: Symbols) -> Piece:
        kept = self._cache.kept
        if request.prompt in kept and all(sample.history for sample in request.samples):
            return Piece(Prompt(), self._cache.share(kept[request.prompt].prompt))
        found = self._longest_prefix(tokens, [(one.tokens, one.prompt) for one in kept.values()])
        return found[1] if found else Piece(request.prompt, Cached())

    def _kept_history(self, prompt: Prompt, history: Prompt) -> Piece | None:
        """The episode has gone on, so the history that it came from is not kept any longer."""
        kept = self._cache.kept[prompt].histories if history and prompt in self._cache.kept else []
        if not (found := kept and self._longest_prefix(Symbols.of(history, self._family.placeholder_ids), kept)):
            return None
        self._cache.release(kept.pop(found[0])[1])
        return found[1]

    def _longest_prefix(self, tokens: Symbols, known: Sequence[tuple[Symbols, Cached]]) -> tuple[int, Piece] | None:
        """The best of `known`, and what is left to compute after it. The last token always is, for its output."""
        best, longest = None, 0
        for index, (theirs, cached) in enumerate(known):
            length = theirs.shared_length(tokens, stop=-1)
            if self._family.recurrent_layers:
                length = next((at.length for at in (cached, cached.earlier) if at and at.length <= length), 0)
            if length > longest and theirs.is_worth_sharing(length):
                best, longest = index, length
        if best is None:
            return None
        theirs, cached = known[best]
        if longest < cached.length:
            position = cached.next_position - int(self._family.positions(theirs[longest:].prompt, 0).max()) - 1
            cached = Cached(cached.pages, longest, position, cached.earlier.states if cached.earlier else {})
        return best, Piece(tokens[longest:].prompt, self._cache.share(cached))

    def _compute_histories(self, pieces: Sequence[Piece]) -> None:
        if self._family.recurrent_layers:  # the next turn may begin from a state before the end
            stable = {one: part for one in pieces if (part := self._stable_part(one))}
            self._compute_trees(list(stable.values()))
            for piece, done in stable.items():
                piece.tokens, piece.hidden = piece.tokens.after(done.tokens), done.hidden
                piece.cached = replace(done.cached, earlier=replace(done.cached, pages=[], earlier=None))
        self._compute_trees(pieces)

    def _stable_part(self, piece: Piece) -> Piece | None:
        """What the next turn is expected to keep of it. None if that is all, or ends before the piece begins."""
        chat = self._family.chat
        unstable = piece.unstable_tokens or (chat.unstable_tokens if chat.may_rewrite else None)
        if unstable is None or unstable > len(piece.tokens):
            return None
        tokens = Symbols.of(piece.tokens, self._family.placeholder_ids)
        return replace(piece, tokens=tokens[: tokens.shared_length(tokens, stop=len(tokens) - unstable)].prompt)

    def _compute_trees(self, pieces: Sequence[Piece]) -> None:
        """Pieces that continue the same tokens make a prefix tree, which is computed one depth at a time."""
        cache, trees, ends = self._cache, dict[Hashable, PrefixTree](), defaultdict[Node, list[Piece]](list)
        done: dict[Node, Piece] = {}
        for piece in (one for one in pieces if one.tokens):
            if (key := (piece.context, piece.cached.length, *piece.cached.pages[-1:])) not in trees:
                trees[key] = PrefixTree(self._family.placeholder_ids)
                done[trees[key].root] = Piece(Prompt(), cache.share(piece.cached), piece.context)
            ends[trees[key].add(piece.tokens)].append(piece)
            cache.release(piece.cached)
        while done:
            level: dict[Node, Piece] = {}
            for node, own in done.items():
                for piece in ends[node]:
                    piece.cached, piece.hidden = cache.share(own.cached), own.hidden
                level |= {one: Piece(one.tokens.prompt, cache.share(own.cached), own.context) for one in node.children}
                cache.release(own.cached)
            if (new := list(level.values())) and not (new[0].context and self._shortcut(new)):
                _compute(new, self._policy, cache)
            done = level


def pack_tokens(family: FastFamily, device: str) -> int:
    """A recurrent layer works in float32, and takes several times the memory for each token."""
    return _PACK_TOKENS[device] // (2 if family.recurrent_layers and device == "cuda" else 1)


def _compute(pieces: Sequence[Piece], policy: FastPolicy, cache: PagedCache) -> None:
    most = pack_tokens(policy.family, policy.device.type)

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
    packed = packer.finish(device, {})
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
