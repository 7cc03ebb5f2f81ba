"""Cuts groups into micro-batches under a token budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields

import torch

from vlm_rl.models.packing import shared_prefixes
from vlm_rl.models.policy import Bundle
from vlm_rl.types import Episode, Targets
from vlm_rl.utils.batching import runs_that_fit


def micro_batches(
    bundles: Iterable[Bundle], max_tokens: int, image_token_id: int | None = None
) -> Iterator[list[Bundle]]:
    """In order. A group over the budget is split, and each part gets its own copy of the prompt.

    With `image_token_id`, text that a pack's prompts share counts once.
    """

    def fits(run: list[tuple[Bundle, int]]) -> bool:
        excess = sum(tokens for _, tokens in run) - max_tokens
        if excess <= 0 or image_token_id is None:
            return excess <= 0
        prefixes = shared_prefixes([part.prompt for part, _ in run], image_token_id)
        each = [prefixes[part.prompt] for part, _ in run if part.prompt in prefixes]
        return excess <= sum(map(len, each)) - sum(map(len, set(each)))

    parts = ((part, tokens) for bundle in bundles for part, tokens in _split(bundle, max_tokens))
    for run in runs_that_fit(parts, fits):
        yield [part for part, _ in run]


def evened(batches: list[list[Bundle]], count: int, max_tokens: int) -> list[list[Bundle]]:
    """As `count` packs of about one size, largest first. Ranks wait for each other at every pack."""
    parts = sorted(((tokens_in(part), part) for batch in batches for part in batch), key=lambda pair: -pair[0])
    packs: list[list[Bundle]] = [[] for _ in parts[:count]]
    sizes = [0] * len(packs)
    for tokens, part in parts:
        smallest = sizes.index(min(sizes))
        packs[smallest].append(part)
        sizes[smallest] += tokens
    fits = all(size <= max_tokens or len(pack) == 1 for size, pack in zip(sizes, packs, strict=True))
    return sorted(packs if fits else batches, key=lambda pack: -sum(map(tokens_in, pack)))


def episodes_in(bundles: Iterable[Bundle]) -> list[Episode]:
    return [episode for bundle in bundles for episode in bundle.episodes]


def tokens_in(bundle: Bundle) -> int:
    return len(bundle.prompt) + sum(episode.branch_length for episode in bundle.episodes)


def _split(bundle: Bundle, max_tokens: int) -> Iterator[tuple[Bundle, int]]:
    sized = [(episode, episode.branch_length) for episode in bundle.episodes]

    def tokens(run: list[tuple[Episode, int]]) -> int:
        return len(bundle.prompt) + sum(length for _, length in run)

    for run in runs_that_fit(sized, lambda run: tokens(run) <= max_tokens):
        yield Bundle(bundle.prompt, [episode for episode, _ in run]), tokens(run)


def joined(targets: Sequence[Targets], device: torch.device) -> Targets:
    columns = {field.name: [getattr(one, field.name) for one in targets] for field in fields(Targets)}
    return Targets(**{name: torch.cat(parts).to(device) for name, parts in columns.items() if parts[0] is not None})
