"""The steps of a loop in which every rank holds every group, and targets are set in place."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from vlm_rl._compat import is_replaced
from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.algorithms.batch import Batch, GroupScores, Scored, targets_of
from vlm_rl.backends.backend import Backend, LossFunction
from vlm_rl.errors import UserError
from vlm_rl.loop.collector import Collector
from vlm_rl.loop.guards import parity
from vlm_rl.settings.algorithm import REFERENCE, ViewSettings
from vlm_rl.tracking import Log
from vlm_rl.tracking.metrics import summary_of
from vlm_rl.trainer import Trainer
from vlm_rl.types import Group, Metrics, Rollouts
from vlm_rl.utils import signals, timing
from vlm_rl.utils.collectives import all_gather_dict, shared_errors, world
from vlm_rl.utils.seeds import derive_seed


def advantages(
    self: Algorithm, groups: Sequence[Group], old: GroupScores | None, reference: GroupScores | None
) -> Metrics:
    summaries = [summary_of(group)._replace(informative=self.is_informative(group)) for group in groups]
    batch = self.make_batch(
        Rollouts(dict(enumerate(groups)), summaries), Scored(old, {REFERENCE: reference} if reference else {})
    )
    for slot, copy in batch.groups.items():
        for episode, with_targets in zip(groups[slot].episodes, copy.episodes, strict=True):
            episode.targets = with_targets.targets
    return batch.metrics


def mini_batches(self: Algorithm, groups: Sequence[Group], seed: int) -> Iterator[list[Group]]:
    by_slot = dict(enumerate(groups))
    batch = Batch(by_slot, self.sizes(by_slot, list(by_slot)), {})
    for mini_batch in batch.split(self.settings.mini_batches, self.settings.ppo_epochs, seed):
        for targets in targets_of([groups[slot] for slot in mini_batch.every_slot]):
            weighed = self.weigh(targets, mini_batch)
            targets.weights, targets.metric_weights = weighed.weights, weighed.metric_weights
        yield [groups[slot] for slot in mini_batch.slots]


def update(self: Backend, groups: Sequence[Group], loss: LossFunction, step: int, critic_only: bool = False) -> Metrics:
    own = {groups[slot]: slot for slot in world().share(len(groups))}
    metrics, old_logprobs = self.train_step(list(own), loss, step, critic_only)
    for slot, theirs in all_gather_dict({own[group]: found for group, found in old_logprobs.items()}).items():
        for targets, logprobs in zip(targets_of([groups[slot]]), theirs, strict=True):
            targets.old_logprobs = logprobs
    return metrics


def collect(self: Collector, algorithm: Algorithm, step: int) -> list[Group]:
    rollouts = self.roll_out(self.draw(step), algorithm, step)
    return [group for _, group in sorted(all_gather_dict(rollouts.by_slot).items())]


def learn(self: Any, algorithm: Any, groups: list[Group], clock: timing.Stopwatch) -> Metrics:
    tied = {}
    if algorithm.settings.dynamic_sampling_rounds:
        tied = {"advantage/tied_groups": fmean(not algorithm.is_informative(group) for group in groups)}
        groups = sorted(groups, key=algorithm.is_informative, reverse=True)[: self.settings.groups_per_batch]
    if algorithm.settings.all_views not in ({}, {REFERENCE: ViewSettings(model=REFERENCE)}):
        raise UserError("algorithm.views cannot be scored while a method of the older loop is overridden: remove one")
    with clock.phase("score"):
        old = self.backend.score(groups) if algorithm.needs.old_logprobs else None
        reference = self.backend.score(groups, reference=True) if algorithm.needs.reference else None
    metrics = algorithm.advantages(groups, old, reference) | tied
    critic_only = 0 <= self.step - self.settings.sft_steps < algorithm.settings.critic_warmup_steps
    loss = partial(algorithm.loss, critic_only=critic_only)
    with clock.phase("update"):
        batches = algorithm.mini_batches(groups, derive_seed(self.seed, "mini-batches", self.step))
        updates = [self.backend.update(batch, loss, self.step + 1, critic_only) for batch in batches]
    means = {key: fmean(update[key] for update in updates) for key in (updates[0] if updates else ())}
    return {"loss/total": 0.0, "grad_norm": 0.0} | metrics | means | parity(groups, self.step)


def take_step(self: Any, log: Log, clock: timing.Stopwatch, stop: signals.StopRequest) -> None:
    collector, step = self.collector, self.step + 1
    algorithm = self.warm_start if step <= self.settings.sft_steps else self.algorithm
    with clock.running():
        groups = collector.collect(algorithm, self.step)
        skipped = {"data/skipped_rows": collector.sampler.skipped}
        collector.while_training(algorithm, step if step < self.settings.total_steps else None)
        metrics = self.learn(algorithm, groups, clock)
        collector.trained()
        self.step = step
        if not algorithm.needs.demonstrations:
            metrics |= collector.curriculum.observe(groups, step)
        try:
            own = {slot: groups[slot] for slot in world().share(len(groups))}
            metrics |= self.callbacks.on_step(step, metrics, Rollouts(own, list(map(summary_of, groups))))
            collector.rollout.sync_weights(step, self.backend)
        finally:
            with shared_errors():
                log.log_step(step, groups, metrics | skipped | clock.lap())
    self.guards.check_weights(self.backend.weight_growth(), step)
    self.guards.check(groups, metrics)


def reroute(trainer: Trainer) -> Any:
    methods = [(trainer, "take_step"), (trainer, "learn"), (trainer.collector, "collect"), (trainer.backend, "update")]
    methods += [
        (one, name) for one in (trainer.algorithm, trainer.warm_start) for name in ("advantages", "mini_batches")
    ]
    return _by_take_step if any(is_replaced(*method) for method in methods) else None


def _by_take_step(self: Any, log: Log) -> None:
    self.take_step(log, timing._current.get() or timing.Stopwatch(), signals._current.get() or signals.StopRequest())
