"""The backend seam, and all that backends have in common: who takes which groups, the loss, and the files."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from vlm_rl.backends.micro_batches import episodes_in, joined, micro_batches, tokens_in
from vlm_rl.backends.schedule import lr_scale
from vlm_rl.errors import UserError
from vlm_rl.models.parts import is_adapter
from vlm_rl.models.policy import Bundle, Policy
from vlm_rl.models.shards import read_shards, write_shards
from vlm_rl.models.trained import OPTIMIZER_FILE, WEIGHTS_FILE
from vlm_rl.models.weights import NamedTensors, trained_weights
from vlm_rl.settings import Settings
from vlm_rl.types import Episode, Group, Metrics, Prompt, Reply, Scores, Targets, Turn
from vlm_rl.utils import collectives

# (scores, targets, each token's episode, number of episodes) -> the pack's share of the loss, and of its metrics.
LossFunction = Callable[[Scores, Targets, Tensor, int], tuple[Tensor, dict[str, Tensor]]]
# (a micro-batch, its scores) -> its share of the loss.
Consume = Callable[[list[Bundle], Scores], Tensor]


class Backend(ABC):
    """Every rank makes the same calls with the same groups, and gets the same results.

    The ranks that run one copy of the model together are a replica. Replicas take whole groups, by their tokens.
    """

    def __init__(self, policy: Policy, settings: Settings, replica: int, replicas: int) -> None:
        self.policy, self._settings, self._place = policy, settings, (replica, replicas)
        self._trained = trained_weights(policy)
        # Then the reference is the policy with its adapters switched off.
        self._adapters_only = all(is_adapter(name) for name in self._trained if name.startswith("model."))
        end = policy.family.end_of_turn_id
        self._filler = [Bundle(Prompt((end,)), [Episode([Turn(Prompt(), Reply("", (end,)), (), 0.0)])])]

    @torch.no_grad()
    def score(self, groups: Sequence[Group], reference: bool = False) -> dict[Group, list[Scores]]:
        """Each episode's scores under the policy, or under the model that the run began with."""
        bundles = [Bundle(group.prompt, group.episodes) for group in groups]
        number = {id(episode): index for index, episode in enumerate(episodes_in(bundles))}
        own: dict[int, Scores] = {}

        def keep(batch: list[Bundle], scores: Scores) -> Tensor:
            episodes = episodes_in(batch)
            columns = [scores.logprobs, scores.entropy, *([] if scores.values is None else [scores.values])]
            for episode, *parts in zip(episodes, *(_by_episode(column, episodes) for column in columns), strict=True):
                own[number[id(episode)]] = Scores(*parts)
            return scores.logprobs.new_zeros(())

        self._run_own_share(bundles, keep, reference)
        found = collectives.all_gather_dict(own)
        return {group: [found[number[id(episode)]] for episode in group.episodes] for group in groups}

    def update(self, groups: Sequence[Group], loss: LossFunction, step: int, critic_only: bool = False) -> Metrics:
        """One optimiser step on the episodes that have targets."""
        bundles = [Bundle(group.prompt, [episode for episode in group.episodes if episode.targets]) for group in groups]
        everyone = episodes_in(bundles)
        number = {id(episode): index for index, episode in enumerate(everyone)}
        all_targets = [episode.targets for episode in everyone if episode.targets]
        shares: dict[int, dict[str, Tensor]] = {}  # by a micro-batch's first episode, so that each counts once
        new_logprobs: dict[int, Tensor] = {}

        def loss_of(batch: list[Bundle], scores: Scores) -> Tensor:
            episodes, device = episodes_in(batch), self.policy.device
            numbers = [number[id(episode)] for episode in episodes]
            targets = [all_targets[index] for index in numbers]
            if targets[0].old_logprobs is None:  # the first update is on-policy, so this pass is the old policy's too
                for index, logprobs in zip(numbers, _by_episode(scores.logprobs, episodes), strict=True):
                    all_targets[index].old_logprobs = new_logprobs[index] = logprobs
            episode_index = torch.repeat_interleave(torch.tensor([len(one.advantages) for one in targets]))
            value, metrics = loss(scores, joined(targets, device), episode_index.to(device), len(targets))
            shares[numbers[0]] = {"loss/total": value.detach(), **metrics}
            return value * (1 + 0 * value.detach())  # a loss that is not finite spoils the gradient, and is skipped

        self._run_own_share(bundles, loss_of, reference=False)
        for index, logprobs in collectives.all_gather_dict(new_logprobs).items():
            all_targets[index].old_logprobs = logprobs
        scale = lr_scale(self._settings.optim, step, self._settings.trainer.total_steps)
        norm = self._step(scale, critic_only)
        self.policy.weights_changed()

        totals: Metrics = defaultdict(float)
        as_numbers = {first: {key: float(value) for key, value in share.items()} for first, share in shares.items()}
        for _, share in sorted(collectives.all_gather_dict(as_numbers).items()):
            for key, value in share.items():
                totals[key] += value
        skipped = float(not math.isfinite(norm))
        return {"grad_norm": norm, "optim/lr": scale * self._settings.optim.lr, "optim/skipped": skipped, **totals}

    def save(self, folder: Path) -> None:
        """Write the weights that differ from the base model's, and the optimiser's state."""
        inherited = self.weights(sorted(self.policy.inherited - self._trained.keys()))
        write_shards(chain(inherited, self._masters()), folder, WEIGHTS_FILE)
        write_shards(self._moments(), folder, OPTIMIZER_FILE)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Go on from what `save` wrote, under any backend and layout."""
        weights = read_shards(folder, WEIGHTS_FILE)
        for name, weight in self._trained.items():
            if name not in weights or weights[name].shape != weight.shape:
                raise UserError(f"{folder} did not train this model's {name}: resume with the settings it had")
        self._restore(weights, read_shards(folder, OPTIMIZER_FILE))
        self.policy.weights_changed()

    @abstractmethod
    def weights(self, names: Iterable[str]) -> NamedTensors:
        """As `WeightSource.weights`: any of the policy's weights, trained or not, under their stored names."""

    @abstractmethod
    def _run(self, batches: list[list[Bundle]], consume: Consume, reference: bool) -> None:
        """Score each micro-batch and call `consume`, on at least one rank of the replica. All replicas get as many.

        With gradients enabled, also go backward from what it returns: they add up over micro-batches and replicas.
        """

    @abstractmethod
    def _step(self, lr_scale: float, critic_only: bool) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite, nothing has changed."""

    @abstractmethod
    def _masters(self) -> NamedTensors:
        """The trained weights, whole and in float32, in the same order on every rank."""

    @abstractmethod
    def _moments(self) -> NamedTensors:
        """Likewise `NAME:exp_avg`, `NAME:exp_avg_sq` and the scalar `NAME:step`, of the weights that have stepped."""

    @abstractmethod
    def _restore(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        """Take this rank's part of what `_masters` and `_moments` gave. The tensors are files: copy from them."""

    def _run_own_share(self, bundles: list[Bundle], consume: Consume, reference: bool) -> None:
        own = [bundles[index] for index in collectives.own_share(list(map(tokens_in, bundles)), self._place)]
        batches = list(micro_batches(own, self._settings.backend.max_tokens_per_pack))
        # Shared weights need as many passes on every rank, so some run idle.
        batches += [self._filler] * (max(collectives.all_gather(len(batches))) - len(batches))

        def unless_idle(batch: list[Bundle], scores: Scores) -> Tensor:
            return 0 * scores.logprobs.sum() if batch is self._filler else consume(batch, scores)

        self._run(batches, unless_idle, reference)


def _by_episode(values: Tensor, episodes: Sequence[Episode]) -> list[Tensor]:
    parts = values.detach().cpu().split([len(episode.reply_token_ids) for episode in episodes])
    return [part.clone() for part in parts]  # a view would be sent with its whole pack
