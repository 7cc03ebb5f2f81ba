"""One class for every algorithm: it turns groups into per-token targets, and a model's scores into a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from vlm_rl.algorithms import losses
from vlm_rl.algorithms.batch import (
    Batch,
    EpisodeWithTargets,
    MiniBatch,
    Scored,
    Size,
    StepBatch,
    Targets,
    TokenBatch,
    sampler_logprobs_of,
)
from vlm_rl.algorithms.distill import group_kl
from vlm_rl.algorithms.estimators import center_groups, episode_means, gae
from vlm_rl.algorithms.hooks import Advantage, PolicyLoss
from vlm_rl.algorithms.moments import is_tied, pooled
from vlm_rl.algorithms.training_rewards import overlong_penalty, training_rewards, worst_finished
from vlm_rl.models.policy import Bundle
from vlm_rl.models.scores import Scores
from vlm_rl.settings.algorithm import REFERENCE, TEACHER, AlgorithmSettings
from vlm_rl.types import Episode, Group, Metrics, Rollouts
from vlm_rl.utils.collectives import all_gather_list, shared_errors

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Needs:
    """What the rest of the loop must compute."""

    values: bool
    reference: bool
    entropy: bool  # the entropy's gradient
    old_logprobs: bool  # for the advantages, from a scoring pass; otherwise the update finds them
    demonstrations: bool  # replies are scripted, not sampled


class Algorithm:
    def __init__(self, settings: AlgorithmSettings, max_new_tokens: int) -> None:
        settings.validate()
        self.settings = settings
        self.max_new_tokens = max_new_tokens
        self._parts = settings.parts
        self._kl_in = self._parts.kl_in if settings.kl_coef else None
        self._kl_estimator = settings.kl_estimator or ("k1" if self._kl_in == "reward" else "k3")
        self._loss = PolicyLoss(settings)
        self._advantage = None if settings.has_critic else Advantage(settings)
        imitates = settings.name == "sft"
        self.needs = Needs(
            values=settings.has_critic,
            reference=settings.has_reference,
            entropy=settings.entropy_coef > 0,
            old_logprobs=self._parts.policy_loss != "likelihood" and (settings.has_critic or self._kl_in == "reward"),
            demonstrations=imitates,
        )

    # Rewards to advantages.

    def is_informative(self, group: Group) -> bool:
        """Whether the env's rewards differ within the group. Length and KL penalties alone do not count."""
        totals = [episode.reward for episode in self._with_training_rewards(self._trained_part(group)).episodes]
        return not is_tied(torch.tensor(totals, dtype=torch.float64))

    def trained_groups(self, rollouts: Rollouts) -> dict[int, Group]:
        """This rank's chosen groups, by slot, with only the episodes that train."""
        parts = {slot: self._trained_part(group) for slot, group in rollouts.own_chosen().items()}
        return {slot: group for slot, group in parts.items() if group.episodes}

    def make_batch(self, rollouts: Rollouts, scored: Scored) -> StepBatch:
        """Every rank calls it with its own groups, and statistics are taken over all ranks."""
        with shared_errors():
            batch = _scored_batch(scored)
            worst = worst_finished(rollouts.summaries) if self.settings.group_size == 1 else {}
            groups = [self._with_training_rewards(one, worst.get(one.task.env, 0.0)) for one in scored.groups.values()]
            rewards = self._token_rewards(groups, batch.targets)
            estimates = self._gae(batch, rewards) if self.needs.values else self._estimates(groups, batch, rewards)
        if self.needs.values:
            targets, metrics = self._critic_targets(batch, estimates)
        else:
            targets, metrics = replace(batch.targets, advantages=self._whitened(batch, estimates).float()), {}
        batch, slots = Batch(batch.bundles, targets), list(scored.groups)

        everyones = dict(all_gather_list(zip(slots, self._sizes(batch), strict=True)))
        sizes = {slot: everyones[slot] for slot in rollouts.chosen if slot in everyones}
        metrics = metrics | self._metrics(rollouts, batch) if sizes else {"advantage/left_out": 1.0}
        return StepBatch(batch.bundles, targets, slots=slots, sizes=sizes, metrics=scored.metrics | metrics)

    def _trains(self, episode: Episode) -> bool:
        dropped = episode.truncated and self.settings.on_truncation == "drop"
        return not episode.failed and not dropped and bool(episode.reply_token_ids)

    def _trained_part(self, group: Group) -> Group:
        return replace(group, episodes=list(filter(self._trains, group.episodes)))

    def _with_training_rewards(self, group: Group, worst: float = 0.0) -> Group:
        episodes = training_rewards(group.episodes, group.reward_weights, self.settings.on_truncation, worst)
        return replace(group, episodes=episodes)

    def _token_rewards(self, groups: Sequence[Group], targets: Targets) -> Tensor:
        """Each turn's reward is on the turn's last token. The overlong and KL penalties are subtracted."""
        values: list[float] = []
        for episode in (episode for group in groups for episode in group.episodes):
            own, end = [0.0] * len(episode.reply_token_ids), 0
            for turn in episode.turns:
                end += len(turn.reply.token_ids)
                own[max(end - 1, 0)] += required(turn.reward)
            own[-1] -= self._overlong_penalty(episode)
            values += own
        rewards = torch.tensor(values, dtype=torch.float64)
        return rewards - self.settings.kl_coef * self._old_kl(targets) if self._kl_in == "reward" else rewards

    def _overlong_penalty(self, episode: Episode) -> float:
        longest = max(len(turn.reply.token_ids) for turn in episode.turns)
        return overlong_penalty(longest, self.max_new_tokens, self.settings.overlong_fraction)

    def _old_kl(self, targets: Targets) -> Tensor:
        return losses.kl(required(targets.old_logprobs), required(targets.ref_logprobs), self._kl_estimator)

    def _estimates(self, groups: Sequence[Group], batch: Batch, rewards: Tensor) -> Tensor:
        """Calls the advantage function on each group."""
        targets, estimates = replace(batch.targets, rewards=rewards), [rewards[:0]]
        for group, bundle in zip(groups, batch.bundles, strict=True):
            spans = [required(batch.span_of(episode)) for episode in bundle.episodes]
            episodes: list[Episode] = list(map(EpisodeWithTargets.of, group.episodes, [targets[one] for one in spans]))
            totals = torch.stack([rewards[span].sum() for span in spans])
            estimates += required(self._advantage)(totals, replace(group, episodes=episodes))
        return torch.cat(estimates)

    def _whitened(self, batch: Batch, estimates: Tensor) -> Tensor:
        """Standardises over the whole step, in which each token or each episode counts once."""
        if self.settings.whitening == "none":
            return estimates
        counted = estimates if self.settings.whitening == "token" else episode_means(estimates, batch.lengths)
        return pooled({"advantages": counted})["advantages"].standardize(estimates)

    def _gae(self, batch: Batch, rewards: Tensor) -> Tensor:
        gamma, gae_lambda = required(self.settings.gamma), required(self.settings.gae_lambda)
        values, spans = required(batch.targets.old_values).double(), map(batch.span_of, batch.episodes)
        return torch.cat([rewards[:0], *(gae(rewards[span], values[span], gamma, gae_lambda) for span in spans)])

    def _critic_targets(self, batch: Batch, errors: Tensor) -> tuple[Targets, Metrics]:
        """`errors` are the GAE estimates, which are the returns less the old values."""
        values, estimates = required(batch.targets.old_values).double(), errors
        returns = errors + values
        if self._parts.advantage == "gae_group" and batch.bundles:
            estimates = center_groups(errors, batch.lengths, [len(bundle.episodes) for bundle in batch.bundles])
        found = pooled({"values": values, "returns": returns, "errors": errors, "estimates": estimates})
        advantages = estimates if self._parts.advantage == "gae" else found["estimates"].standardize(estimates)
        unexplained = 1.0 if found["returns"].is_tied else found["errors"].squares / found["returns"].squares
        return replace(batch.targets, advantages=advantages.float(), returns=returns.float()), {
            "critic/value_mean": found["values"].mean,
            "critic/return_mean": found["returns"].mean,
            "critic/explained_variance": 1 - unexplained,
        }

    def _sizes(self, batch: Batch) -> Iterator[Size]:
        other_terms = self.needs.values or self.needs.entropy or self._kl_in == "loss"
        other_terms |= not self._loss.scales_with_advantage
        for bundle in batch.bundles:
            advantages = required(batch.targets.advantages)[batch.tokens_of([bundle])]
            yield Size(len(bundle.episodes), len(advantages), other_terms or bool(advantages.any()))

    def _metrics(self, rollouts: Rollouts, batch: Batch) -> Metrics:
        chosen = [episode for group in rollouts.own_chosen().values() for episode in group.episodes]
        values = {"advantage/left_out": torch.tensor([batch.span_of(episode) is None for episode in chosen])}
        if not self.needs.demonstrations:
            values["advantage/abs_mean"] = required(batch.targets.advantages).abs()
        if self.settings.overlong_fraction:
            penalties = list(map(self._overlong_penalty, batch.episodes))
            values["advantage/overlong_penalty"] = torch.tensor(penalties, dtype=torch.float64)
        if self._kl_in == "reward":
            values["advantage/kl"] = self._old_kl(batch.targets)
        metrics = {name: moments.mean for name, moments in pooled(values).items()}
        if self.settings.group_size > 1 and not self.needs.demonstrations:  # of all sampled groups, chosen or not
            metrics["advantage/tied_groups"] = fmean(not group.informative for group in rollouts.summaries)
        return metrics

    # Advantages to loss.

    def weigh(self, batch: Batch, mini_batch: MiniBatch) -> Batch:
        """Adds each token's share of the mini-batch's loss. `batch` is this rank's part of that mini-batch."""
        lengths = batch.per_token(batch.lengths)
        divisor: Tensor | int = mini_batch.normalizer_tokens
        if self._parts.normalizer != "token":
            per_episode = lengths if self._parts.normalizer == "sequence" else self.max_new_tokens
            divisor = mini_batch.normalizer_episodes * per_episode
        ones = torch.ones(len(lengths))
        targets = replace(batch.targets, weights=ones / divisor, metric_weights=ones / mini_batch.tokens)
        return Batch(batch.bundles, targets)

    def loss(
        self, scores: Scores, targets: Targets, episode_index: Tensor, num_episodes: int, critic_only: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One micro-batch's share of the mini-batch's loss and metrics. Both add up over the micro-batches."""
        settings, weights = self.settings, required(targets.weights)
        policy, per_token = self._policy_loss(scores, targets, episode_index, num_episodes)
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
        shares = required(targets.metric_weights)
        metrics = {name: (shares * values.detach()).sum() for name, values in per_token.items()}
        return (weights * total).sum(), {"loss/policy": (weights * policy.detach()).sum(), **metrics}

    def _policy_loss(
        self, scores: Scores, targets: Targets, episode_index: Tensor, num_episodes: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        settings, logprobs = self.settings, scores.logprobs
        old_logprobs = (logprobs if targets.old_logprobs is None else targets.old_logprobs).detach()
        views = {**targets.views, **scores.views}
        batch = TokenBatch(
            logprobs=logprobs,
            entropy=scores.entropy,
            old_logprobs=old_logprobs,
            sampler_logprobs=targets.sampler_logprobs,
            ref_logprobs=targets.ref_logprobs,
            advantages=required(targets.advantages),
            episode_index=episode_index,
            num_episodes=num_episodes,
            views=views if targets.ref_logprobs is None else {**views, REFERENCE: targets.ref_logprobs},
            top_logprobs=scores.candidates,
            teacher_top_logprobs=targets.teacher_top_logprobs,
            group_kl=targets.group_kl,
        )
        loss, per_token = self._loss(batch)
        per_token |= {f"views/{name}/log_ratio": logprobs - view for name, view in views.items()}
        if self.needs.demonstrations:
            per_token["loss/sft"] = -logprobs
        else:
            per_token.setdefault("policy/approx_kl", losses.kl(old_logprobs, logprobs.detach(), "k3"))
        if settings.importance_cap is not None:
            mismatch = losses.ratio_of(old_logprobs, required(targets.sampler_logprobs))
            per_token["policy/importance_weight"] = mismatch.clamp(max=settings.importance_cap)
            per_token["policy/importance_capped"] = mismatch > settings.importance_cap
            loss = loss * per_token["policy/importance_weight"]
        return loss, per_token


def _scored_batch(scored: Scored) -> Batch:
    bundles = []
    for index, group in enumerate(scored.groups.values()):
        views = {name: Bundle(own[index].prompt, own[index].episodes) for name, own in scored.gradient_views.items()}
        bundles.append(Bundle(group.prompt, group.episodes, views))
    teacher, logprobs = scored.views.get(TEACHER), {name: one.logprobs for name, one in scored.views.items()}
    sampled, kl = sampler_logprobs_of((batch := Batch(bundles)).episodes), None
    if teacher and sampled is not None:
        log_ratios = iter((sampled - teacher.logprobs).split(batch.lengths))
        kl = torch.cat([group_kl([next(log_ratios) for _ in bundle.episodes]) for bundle in bundles])
    targets = Targets(
        sampler_logprobs=sampled,
        group_kl=kl,
        old_logprobs=scored.old.logprobs if scored.old else None,
        old_values=scored.old.values if scored.old else None,
        ref_logprobs=logprobs.pop(REFERENCE, None),
        top_ids=teacher.candidate_ids if teacher else None,
        teacher_top_logprobs=teacher.candidates if teacher else None,
        views=logprobs,
    )
    return Batch(bundles, targets)


def required(value: T | None) -> T:
    assert value is not None, "the caller did not supply what `Algorithm.needs` asks for"
    return value
