"""One class for every algorithm: it turns groups into per-token targets, and a model's scores into a loss."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from vlm_rl.algorithms import advantages, losses
from vlm_rl.settings.algorithm import AlgorithmSettings
from vlm_rl.types import Episode, Group, Metrics, Scores, Targets
from vlm_rl.utils.seeds import derive_seed

GroupScores = Mapping[Group, list[Scores]]  # each list is aligned with `group.episodes`
T = TypeVar("T")

GROUP_ADVANTAGES: dict[str, Callable[[Tensor], Tensor]] = {
    "group_norm": advantages.standardize,
    "group": advantages.center,
    "leave_one_out": advantages.leave_one_out,
    "none": torch.ones_like,
}


@dataclass(frozen=True, slots=True)
class Needs:
    """What the rest of the loop must compute."""

    values: bool
    reference: bool
    entropy: bool  # its gradient
    old_logprobs: bool  # a scoring pass before the update; otherwise the first update's own pass supplies them
    demonstrations: bool  # replies are scripted, not sampled


class Algorithm:
    def __init__(self, settings: AlgorithmSettings, max_new_tokens: int) -> None:
        settings.validate()
        self.settings = settings
        self.max_new_tokens = max_new_tokens
        self._parts = settings.parts
        self._kl_in = self._parts.kl_in if settings.kl_coef else None
        self._kl_estimator = settings.kl_estimator or ("k1" if self._kl_in == "reward" else "k3")
        self._mini_batch_tokens = 1
        imitates = self._parts.policy_loss == "likelihood"
        self.needs = Needs(
            values=settings.has_critic,
            reference=self._kl_in is not None,
            entropy=settings.entropy_coef > 0,
            old_logprobs=not imitates and (settings.has_critic or self._kl_in == "reward" or settings.mini_batches > 1),
            demonstrations=imitates,
        )

    # Rewards to advantages.

    def is_informative(self, group: Group) -> bool:
        """Whether the env's rewards differ within the group. Length and KL penalties alone do not count."""
        totals = [float(self._env_rewards(episode).sum()) for episode in group.episodes if self._trains(episode)]
        return not advantages.is_tied(torch.tensor(totals, dtype=torch.float64))

    def advantages(self, groups: Sequence[Group], old: GroupScores | None, reference: GroupScores | None) -> Metrics:
        """Set every episode's `targets`, or leave None to keep it out of the loss."""
        for group in groups:
            for sample, episode in enumerate(group.episodes):
                scores = (None if by_group is None else by_group[group][sample] for by_group in (old, reference))
                episode.targets = blank_targets(episode, *scores) if self._trains(episode) else None
        episodes = [episode for group in groups for episode in trained(group)]
        if not episodes:
            return {"advantage/left_out": 1.0}
        metrics = {"advantage/left_out": 1 - len(episodes) / sum(len(group.episodes) for group in groups)}
        if self.needs.demonstrations:
            self._compare_within(groups)
            return metrics

        if self.needs.values:
            metrics |= self._compare_with_critic(groups)
        else:
            self._compare_within(groups)
        targets = [required(episode.targets) for episode in episodes]
        metrics["advantage/abs_mean"] = float(torch.cat([each.advantages for each in targets]).abs().mean())
        if self.settings.group_size > 1:
            metrics["advantage/tied_groups"] = fmean(not self.is_informative(group) for group in groups)
        if self.settings.overlong_fraction:
            metrics["advantage/overlong_penalty"] = fmean(map(self._overlong_penalty, episodes))
        if self._kl_in == "reward":
            metrics["advantage/kl"] = float(torch.cat([self._old_kl(each) for each in targets]).mean())
        return metrics

    def _trains(self, episode: Episode) -> bool:
        dropped = episode.truncated and self.settings.on_truncation == "drop"
        return not episode.failed and not dropped and bool(episode.reply_token_ids)

    def _env_rewards(self, episode: Episode) -> Tensor:
        """One value a token: each turn's reward, on the turn's last token."""
        rewards = torch.zeros(len(episode.reply_token_ids), dtype=torch.float64)
        if episode.truncated and self.settings.on_truncation == "zero":
            return rewards
        end = 0
        for turn in episode.turns:
            end += len(turn.reply.token_ids)
            rewards[max(end - 1, 0)] += required(turn.reward)
        return rewards

    def _rewards(self, episode: Episode) -> Tensor:
        rewards = self._env_rewards(episode)
        rewards[-1] -= self._overlong_penalty(episode)
        if self._kl_in == "reward":
            rewards -= self.settings.kl_coef * self._old_kl(required(episode.targets))
        return rewards

    def _overlong_penalty(self, episode: Episode) -> float:
        longest = max(len(turn.reply.token_ids) for turn in episode.turns)
        return advantages.overlong_penalty(longest, self.max_new_tokens, self.settings.overlong_fraction)

    def _old_kl(self, targets: Targets) -> Tensor:
        return losses.kl(required(targets.old_logprobs), required(targets.ref_logprobs), self._kl_estimator)

    def _compare_within(self, groups: Sequence[Group]) -> None:
        for episodes in filter(None, map(trained, groups)):
            totals = torch.stack([self._rewards(episode).sum() for episode in episodes])
            for episode, advantage in zip(episodes, GROUP_ADVANTAGES[self._parts.advantage](totals), strict=True):
                required(episode.targets).advantages.fill_(advantage)

    def _compare_with_critic(self, groups: Sequence[Group]) -> Metrics:
        episodes = [episode for group in groups for episode in trained(group)]
        gamma, gae_lambda = required(self.settings.gamma), required(self.settings.gae_lambda)
        targets = [required(episode.targets) for episode in episodes]
        episode_values = [required(each.old_values).double() for each in targets]
        estimates = torch.cat(
            [
                advantages.gae(self._rewards(episode), values, gamma, gae_lambda)
                for episode, values in zip(episodes, episode_values, strict=True)
            ]
        )
        values = torch.cat(episode_values)
        returns = estimates + values
        lengths = [len(each.advantages) for each in targets]
        if self._parts.advantage == "gae_group":
            estimates = advantages.center_groups(estimates, lengths, [len(trained(group)) for group in groups])
        if self._parts.advantage != "gae":
            estimates = advantages.standardize(estimates)
        for each, own, own_returns in zip(targets, estimates.split(lengths), returns.split(lengths), strict=True):
            each.advantages, each.returns = own.float(), own_returns.float()
        return {
            "critic/value_mean": float(values.mean()),
            "critic/return_mean": float(returns.mean()),
            "critic/explained_variance": advantages.explained_variance(values, returns),
        }

    # Advantages to loss.

    def mini_batches(self, groups: Sequence[Group], seed: int) -> Iterator[list[Group]]:
        """The groups of each optimiser step. Finish one before asking for the next: that sets the weights anew.

        Groups are never split, so there are fewer steps when fewer than `mini_batches` groups have anything to train.
        """
        trainable = [group for group in groups if trained(group)]
        count = min(self.settings.mini_batches, len(trainable))
        for epoch in range(self.settings.ppo_epochs):
            order = random.Random(derive_seed(seed, "mini_batches", epoch)).sample(
                range(len(trainable)), len(trainable)
            )
            for first in range(count):
                batch = [trainable[index] for index in sorted(order[first::count])]
                self._weigh(targets_of(batch))
                batch = [group for group in batch if self._has_gradient(group)] or batch[:1]
                self._mini_batch_tokens = sum(len(each.advantages) for each in targets_of(batch))
                yield batch

    def _weigh(self, targets: Sequence[Targets]) -> None:
        num_tokens = sum(len(each.advantages) for each in targets)
        for each in targets:
            divisor = {
                "token": num_tokens,
                "sequence": len(targets) * len(each.advantages),
                "constant": len(targets) * self.max_new_tokens,
            }[self._parts.normalizer]
            each.weights = torch.full_like(each.advantages, 1 / divisor)

    def _has_gradient(self, group: Group) -> bool:
        other_terms = self.needs.values or self.needs.entropy or self._kl_in == "loss"
        return other_terms or any(each.advantages.any() for each in targets_of([group]))

    def loss(
        self, scores: Scores, targets: Targets, episode_index: Tensor, num_episodes: int, critic_only: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One pack's share of the current mini-batch's loss and metrics: both add up over its packs."""
        settings, weights = self.settings, required(targets.weights)
        policy, per_token = self._policy_loss(scores.logprobs, targets, episode_index, num_episodes)
        per_token["policy/entropy"] = scores.entropy
        total = policy
        if self.needs.entropy:
            total = total - settings.entropy_coef * scores.entropy
        if self._kl_in == "loss":
            per_token["loss/kl"] = losses.kl(scores.logprobs, required(targets.ref_logprobs), self._kl_estimator)
            total = total + settings.kl_coef * per_token["loss/kl"]
        if self.needs.values:
            per_token["loss/value"] = losses.value_loss(
                required(scores.values), required(targets.old_values), required(targets.returns), settings.value_clip
            )
            critic = required(settings.value_coef) * per_token["loss/value"]
            total = critic if critic_only else total + critic

        # Plain token means: the loss's own weights need not sum to 1, and they count groups that were skipped.
        metrics = {name: values.detach().sum() / self._mini_batch_tokens for name, values in per_token.items()}
        return (weights * total).sum(), {"loss/policy": (weights * policy.detach()).sum(), **metrics}

    def _policy_loss(
        self, logprobs: Tensor, targets: Targets, episode_index: Tensor, num_episodes: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        settings, kind, advantage = self.settings, self._parts.policy_loss, targets.advantages
        if kind == "likelihood":
            return -logprobs, {}
        old_logprobs = required(targets.old_logprobs).detach()
        if kind == "gspo":
            ratio = losses.episode_ratio(logprobs, old_logprobs, episode_index, num_episodes)
        else:
            ratio = losses.ratio_of(logprobs, old_logprobs)

        if kind == "sapo":
            taus = required(settings.tau_positive), required(settings.tau_negative)
            loss, held = losses.sapo_loss(ratio, advantage, *taus)
        else:
            low = required(settings.clip_epsilon)
            high = settings.clip_epsilon_high or low
            if kind == "cispo":
                loss, held = losses.cispo_loss(ratio, logprobs, advantage, low, high)
            else:
                loss, held = losses.clip_loss(ratio, advantage, low, high)

        per_token = {"policy/clip_fraction": held, "policy/approx_kl": losses.kl(old_logprobs, logprobs.detach(), "k3")}
        if settings.importance_cap is not None:
            mismatch = losses.ratio_of(old_logprobs, required(targets.sampler_logprobs))
            per_token["policy/importance_weight"] = mismatch.clamp(max=settings.importance_cap)
            per_token["policy/importance_capped"] = mismatch > settings.importance_cap
            loss = loss * per_token["policy/importance_weight"]
        return loss, per_token


def blank_targets(episode: Episode, old: Scores | None, reference: Scores | None) -> Targets:
    return Targets(
        advantages=torch.zeros(len(episode.reply_token_ids), dtype=torch.float32),
        sampler_logprobs=torch.tensor(episode.logprobs, dtype=torch.float32) if episode.logprobs else None,
        old_logprobs=None if old is None else old.logprobs,
        old_values=None if old is None else old.values,
        ref_logprobs=None if reference is None else reference.logprobs,
    )


def trained(group: Group) -> list[Episode]:
    return [episode for episode in group.episodes if episode.targets is not None]


def targets_of(groups: Sequence[Group]) -> list[Targets]:
    return [episode.targets for group in groups for episode in group.episodes if episode.targets is not None]


def required(value: T | None) -> T:
    assert value is not None, "the caller did not supply what `Algorithm.needs` asks for"
    return value
