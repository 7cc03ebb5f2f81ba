"""The flat training batch, and how a step's batch is cut into mini-batches."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlm_rl.models.policy import Bundle
from vlm_rl.models.scores import Scores
from vlm_rl.types import Episode, Group, Metrics
from vlm_rl.utils.seeds import derive_seed


@dataclass(frozen=True, slots=True, eq=False)
class Targets:
    """Each tensor has one value for each sampled token, with the episodes end to end."""

    advantages: Tensor | None = None
    rewards: Tensor | None = None  # with penalties, in float64; only an advantage function gets them
    sampler_logprobs: Tensor | None = None  # None for demonstrations
    old_logprobs: Tensor | None = None  # None: the forward pass of the update supplies them
    ref_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    weights: Tensor | None = None  # each token's share of its mini-batch's loss
    metric_weights: Tensor | None = None  # each token's share of its mini-batch's token means
    top_ids: Tensor | None = None  # [tokens, k]: the teacher's likeliest tokens
    teacher_top_logprobs: Tensor | None = None  # its log-probs of them
    group_kl: Tensor | None = None
    views: Mapping[str, Tensor] = field(default_factory=dict)  # the log-probs of the other views that are scored once

    def __getitem__(self, tokens: Tensor | slice) -> "Targets":
        return _combined([self], lambda columns: columns[0][tokens])

    def to(self, device: torch.device) -> "Targets":
        return _combined([self], lambda columns: columns[0].to(device))

    @staticmethod
    def cat(parts: Sequence["Targets"]) -> "Targets":
        return _combined(parts, torch.cat) if parts else Targets()


def _combined(parts: Sequence[Targets], function: Callable[[list[Tensor]], Tensor]) -> Targets:
    def combine(columns: list[Any]) -> Any:
        if isinstance(columns[0], Mapping):
            return {name: function([views[name] for views in columns]) for name in columns[0]}
        return None if columns[0] is None else function(columns)

    return Targets(**{one.name: combine([getattr(part, one.name) for part in parts]) for one in fields(Targets)})


@dataclass(frozen=True, eq=False)
class Batch:
    """Episodes, and the targets of their sampled tokens. A mini-batch and a micro-batch are selections from one."""

    bundles: Sequence[Bundle]
    targets: Targets = field(default_factory=Targets)

    @cached_property
    def episodes(self) -> list[Episode]:
        return [episode for bundle in self.bundles for episode in bundle.episodes]

    @cached_property
    def lengths(self) -> list[int]:
        """The number of sampled tokens in each episode."""
        return [len(episode.reply_token_ids) for episode in self.episodes]

    def per_token(self, per_episode: Tensor | Sequence[float]) -> Tensor:
        return torch.as_tensor(per_episode).repeat_interleave(torch.tensor(self.lengths, dtype=torch.long))

    def span_of(self, episode: Episode) -> slice | None:
        """Where that episode's tokens lie in the tensors. None if it is not in the batch."""
        return self._spans.get(id(episode))

    def tokens_of(self, bundles: Iterable[Bundle]) -> Tensor:
        """The indexes of their tokens. `bundles` are some of the batch's own, or parts of those."""
        spans = [self._spans[id(episode)] for bundle in bundles for episode in bundle.episodes]
        return torch.cat([torch.arange(0), *(torch.arange(span.start, span.stop) for span in spans)])

    def select(self, bundles: Sequence[Bundle]) -> "Batch":
        return Batch(bundles, self.targets[self.tokens_of(bundles)])

    def with_candidates(self, bundle: Bundle) -> Bundle:
        """The bundle, asking the model for its log-probs of the teacher's likeliest tokens."""
        ids = self.targets.top_ids
        return bundle if ids is None else replace(bundle, candidates=ids[self.tokens_of([bundle])])

    @cached_property
    def _spans(self) -> dict[int, slice]:
        bounds = pairwise(accumulate(self.lengths, initial=0))
        return {id(episode): slice(*pair) for episode, pair in zip(self.episodes, bounds, strict=True)}


class Size(NamedTuple):
    """The size of the part of a group that trains."""

    episodes: int
    tokens: int
    has_gradient: bool


class MiniBatch(NamedTuple):
    """The groups of one optimiser step, on all ranks."""

    slots: list[int]  # without the groups that have no gradient
    tokens: int  # in those slots
    normalizer_episodes: int  # these two also count the groups that have no gradient
    normalizer_tokens: int


@dataclass(frozen=True, eq=False, kw_only=True)
class StepBatch(Batch):
    """All the episodes that this rank trains on in one step, with a bundle for each group."""

    slots: Sequence[int]  # of the bundles
    sizes: Mapping[int, Size]  # by slot, of every rank's groups that have something to train, in order
    metrics: Metrics

    def of_slots(self, slots: Iterable[int]) -> Batch:
        """The groups in those of `slots` that are this rank's."""
        own = dict(zip(self.slots, self.bundles, strict=True))
        return self.select([own[slot] for slot in slots if slot in own])

    def mini_batches(self, count: int, epochs: int, seed: int) -> Iterator[MiniBatch]:
        """Groups are never split, so an epoch has fewer than `count` mini-batches if fewer groups than that train."""
        slots, count = list(self.sizes), min(count, len(self.sizes))
        for epoch in range(epochs):
            order = random.Random(derive_seed(seed, "mini_batches", epoch)).sample(range(len(slots)), len(slots))
            for first in range(count):
                sizes = {slots[index]: self.sizes[slots[index]] for index in sorted(order[first::count])}
                kept = [slot for slot, size in sizes.items() if size.has_gradient]
                episodes, tokens, _ = map(sum, zip(*sizes.values(), strict=True))
                yield MiniBatch(kept, sum(sizes[slot].tokens for slot in kept), episodes, tokens)

    def mean_advantages(self, group: Group) -> list[list[float | None]]:
        """For the logs: the mean advantage of each turn of each episode, or None for a turn that does not train."""
        advantages = self.targets.advantages
        assert advantages is not None

        def of_turns(episode: Episode) -> list[float | None]:
            if (span := self.span_of(episode)) is None:
                return [None] * len(episode.turns)
            turns = advantages[span].split([len(turn.reply.token_ids) for turn in episode.turns])
            return [float(turn.mean()) if len(turn) else None for turn in turns]

        return list(map(of_turns, group.episodes))


@dataclass(frozen=True, slots=True)
class Scored:
    """The episodes that train, and the results of the forward passes before the update."""

    groups: Mapping[int, Group]  # by slot
    old: Scores | None = None  # None if the algorithm does not need them
    views: Mapping[str, Scores] = field(default_factory=dict)
    gradient_views: Mapping[str, Sequence[Group]] = field(default_factory=dict)  # these are scored in each update
    metrics: Metrics = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TokenBatch:
    """What a policy loss is given: a value for each sampled token of some whole episodes, end to end."""

    logprobs: Tensor  # with gradient
    entropy: Tensor  # with gradient
    old_logprobs: Tensor
    sampler_logprobs: Tensor | None  # None for demonstrations
    ref_logprobs: Tensor | None
    advantages: Tensor
    episode_index: Tensor  # from 0
    num_episodes: int
    views: Mapping[str, Tensor]
    # With `algorithm.teacher_top_k`, [tokens, k]: the log-probs of the teacher's likeliest tokens at each position.
    top_logprobs: Tensor | None = None  # the policy's, with gradient
    teacher_top_logprobs: Tensor | None = None  # -inf for a token that the policy cannot sample
    group_kl: Tensor | None = None  # the per-token KL to the teacher in the group's other episodes; NaN if it has none


@dataclass(slots=True)
class EpisodeWithTargets(Episode):
    """What an advantage function is given: an episode with its own part of the batch's tensors."""

    targets: Targets = field(kw_only=True)

    @classmethod
    def of(cls, episode: Episode, targets: Targets) -> "EpisodeWithTargets":
        return cls(**{one.name: getattr(episode, one.name) for one in fields(Episode) if one.init}, targets=targets)


def sampler_logprobs_of(episodes: Iterable[Episode]) -> Tensor | None:
    """None for demonstrations, which no engine has sampled."""
    logprobs = [logprob for episode in episodes for logprob in episode.logprobs]
    return torch.tensor(logprobs, dtype=torch.float32) if logprobs else None
