"""Cuts groups into micro-batches under a token budget."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from vlm_rl.models.policy import Bundle
from vlm_rl.models.prefix_tree import PrefixTree
from vlm_rl.models.scores import Scores
from vlm_rl.utils.batching import runs_that_fit

_MOST_SHARING = 4  # times the budget, before sharing. Attention still gathers a shared prefix's keys for each reply


def micro_batches(
    bundles: Iterable[Bundle], max_tokens: int, placeholder_ids: Sequence[int] | None = None
) -> Iterator[list[Bundle]]:
    """In order. A group over the budget is split, and each part gets its own copy of the prompt.

    With `placeholder_ids`, a prefix that a pack's prompts share counts once.
    """

    def fits(run: list[tuple[Bundle, int]]) -> bool:
        tokens = sum(tokens for _, tokens in run)
        if tokens <= max_tokens or placeholder_ids is None or tokens > _MOST_SHARING * max_tokens:
            return tokens <= max_tokens
        tree = PrefixTree(placeholder_ids)
        for part, _ in run:
            tree.add(part.prompt)
        return tokens - sum(len(part.prompt) for part, _ in run) + tree.size <= max_tokens

    parts = ((part, tokens) for bundle in bundles for part, tokens in _split(bundle, max_tokens))
    for run in runs_that_fit(parts, fits):
        yield [part for part, _ in run]


def by_image(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Those with the same first token and first image become neighbours, so that one pack can share that prefix."""
    alike = defaultdict(list)
    for bundle in bundles:
        alike[bundle.prompt.token_ids[:1], bundle.prompt.images[:1]].append(bundle)
    return list(chain.from_iterable(alike.values()))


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


def tokens_in(bundle: Bundle) -> int:
    own = len(bundle.prompt) + sum(episode.branch_length for episode in bundle.episodes)
    return own + sum(map(tokens_in, bundle.views.values()))


def with_views(batch: list[Bundle]) -> list[Bundle]:
    """All that one pass reads: the bundles, and then each view of them."""
    return batch + [bundle.views[name] for name in batch[0].views for bundle in batch] if batch[0].views else batch


def views_apart(scores: Scores, batch: Sequence[Bundle]) -> Scores:
    """The scores of `with_views(batch)`, as those of `batch`."""
    if not (names := list(batch[0].views)):
        return scores
    own, *others = scores.logprobs.chunk(1 + len(names))
    values, candidates = (None if one is None else one[: len(own)] for one in (scores.values, scores.candidates))
    return Scores(own, scores.entropy[: len(own)], values, candidates, views=dict(zip(names, others, strict=True)))


def _split(bundle: Bundle, max_tokens: int) -> Iterator[tuple[Bundle, int]]:
    prompts = tokens_in(bundle.part([]))
    lengths = [tokens_in(bundle.part([index])) - prompts for index in range(len(bundle.episodes))]

    def tokens(run: list[int]) -> int:
        return prompts + sum(lengths[index] for index in run)

    for run in runs_that_fit(range(len(lengths)), lambda run: tokens(run) <= max_tokens):
        yield bundle.part(run), tokens(run)
