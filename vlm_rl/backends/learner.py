"""Runs an algorithm on a backend for one step: the forward passes before the update, and the update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.algorithms.batch import Batch, Scored, StepBatch, Targets, sampler_logprobs_of
from vlm_rl.algorithms.moments import pooled
from vlm_rl.algorithms.views import View
from vlm_rl.backends.backend import Backend
from vlm_rl.models.policy import Bundle
from vlm_rl.types import Group, Metrics, Rollouts
from vlm_rl.utils.collectives import all_reduce_max
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.timing import timed

# A step whose groups all tie runs no pass. A broken engine causes such steps, so parity is still checked this often.
PARITY_INTERVAL = 10


@dataclass(frozen=True, slots=True)
class Learner:
    """Every rank makes every call, with its own groups."""

    algorithm: Algorithm
    backend: Backend
    seed: int
    step: int  # the number of finished steps, which is the policy's version
    sft_steps: int
    views: Sequence[View] = ()

    @timed("score")
    def score(self, rollouts: Rollouts, probes: Sequence[Group] = ()) -> Scored:
        """Runs only the forward passes that the algorithm needs, and only on the episodes that train."""
        by_slot = self.algorithm.trained_groups(rollouts)
        groups = list(by_slot.values())
        return Scored(
            by_slot,
            old=self.backend.score(groups) if self.algorithm.needs.old_logprobs else None,
            views={view.name: view.scores(groups) for view in self.views if view.scorer},
            gradient_views={view.name: view.of(groups) for view in self.views if not view.scorer},
            metrics=self._parity_of(probes) if all_reduce_max(len(probes)) else {},
        )

    def advantages(self, rollouts: Rollouts, scored: Scored) -> StepBatch:
        return self.algorithm.make_batch(rollouts, scored)

    @timed("update")
    def update(self, batch: StepBatch) -> Metrics:
        """Takes an optimiser step for each mini-batch, and returns the batch's metrics with those of the steps."""
        algorithm, settings, updates = self.algorithm, self.algorithm.settings, []
        imitates = algorithm.needs.demonstrations
        critic_only = 0 <= self.step - self.sft_steps < settings.critic_warmup_steps
        loss, seed = partial(algorithm.loss, critic_only=critic_only), derive_seed(self.seed, "mini-batches", self.step)
        mini_batches = list(batch.mini_batches(settings.mini_batches, settings.ppo_epochs, seed))
        old, unscored = batch.targets.old_logprobs, set[int]()
        if old is None:
            old, unscored = torch.zeros(sum(batch.lengths)), set(batch.sizes)
            batch = replace(batch, targets=replace(batch.targets, old_logprobs=old))
            # The first update is on-policy and supplies its own old log-probs. Tied groups need none.
            later = {slot for one in mini_batches[1:] for slot in one.slots if slot not in mini_batches[0].slots}
            if later and not imitates:
                bundles = batch.of_slots(sorted(later)).bundles
                old[batch.tokens_of(bundles)] = self.backend.score(bundles).logprobs
                unscored -= later

        for mini_batch in mini_batches:
            part = algorithm.weigh(batch.of_slots(mini_batch.slots), mini_batch)
            if is_first_update := unscored.issuperset(mini_batch.slots):
                part = Batch(part.bundles, replace(part.targets, old_logprobs=None))
            metrics, logprobs = self.backend.train_step(part, loss, self.step + 1, critic_only)
            if is_first_update:
                old[batch.tokens_of(part.bundles)] = logprobs
                unscored -= set(mini_batch.slots)
            updates.append(metrics)

        keys = dict.fromkeys(key for update in updates for key in update)
        means = {key: fmean(update[key] for update in updates if key in update) for key in keys}
        gaps = parity(batch.of_slots(slot for slot in batch.slots if slot not in unscored), self.step)
        if batch.sizes and not (gaps or imitates) and (self.step + 1) % PARITY_INTERVAL == 0:
            gaps = self._parity_of(batch.bundles[:1])
        return {"loss/total": 0.0, "grad_norm": 0.0} | batch.metrics | means | gaps

    def _parity_of(self, probes: Sequence[Group | Bundle]) -> Metrics:
        batch = Batch([Bundle(group.prompt, group.episodes) for group in probes])
        sampled, scored = sampler_logprobs_of(batch.episodes), self.backend.score(probes).logprobs
        return parity(Batch(batch.bundles, Targets(sampler_logprobs=sampled, old_logprobs=scored)), self.step)


def parity(batch: Batch, policy_version: int) -> Metrics:
    """The gap between the engine's and the trainer's log-probs. For an older policy's samples, it includes the lag."""
    sampled, scored = batch.targets.sampler_logprobs, batch.targets.old_logprobs
    gaps = {}
    if sampled is not None and scored is not None:
        gap = (sampled - scored).abs()
        is_fresh = batch.per_token([episode.policy_version for episode in batch.episodes]) == policy_version
        gaps = {"logprob": gap[is_fresh], "stale": gap[~is_fresh]}
    metrics: Metrics = {}
    for kind, moments in pooled(gaps).items():
        metrics |= {f"parity/{kind}_mean_abs": moments.mean, f"parity/{kind}_max_abs": moments.high}
    return metrics
