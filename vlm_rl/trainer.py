"""The loop."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.backends.backend import Backend
from vlm_rl.checkpoint.saving import Checkpoints
from vlm_rl.errors import BadRow, Interrupted, LastingFault
from vlm_rl.evaluation import Evaluation
from vlm_rl.loop.collector import Collector
from vlm_rl.loop.guards import Guards, parity
from vlm_rl.settings import TrainerSettings
from vlm_rl.tracking import Log
from vlm_rl.types import Group, Metrics
from vlm_rl.utils.collectives import all_gather, barrier
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.signals import StopRequest
from vlm_rl.utils.timing import Stopwatch


class Evaluate(Protocol):
    def __call__(self, with_control: bool, before_batch: Callable[[], None] = ...) -> Evaluation: ...


@dataclass
class Trainer:
    settings: TrainerSettings
    seed: int
    collector: Collector
    algorithm: Algorithm
    warm_start: Algorithm  # supervised, for the first `sft_steps` steps
    backend: Backend
    guards: Guards
    checkpoints: Checkpoints
    evaluate: Evaluate | None
    step: int = 0  # finished steps
    resumed: Path | None = None

    def run(self, log: Log) -> None:
        rollout = self.collector.rollout
        with closing(rollout.engine):
            if self.evaluate and not all_gather(log.has_baseline)[0]:
                rollout.sync_weights(0, self.backend)
                log.log_eval(0, "baseline", self.evaluate(with_control=False))
            if self.resumed:
                self.backend.load(self.resumed)
            rollout.sync_weights(self.step, self.backend)
            self.take_steps(log)
            if self.evaluate:
                log.log_eval(self.step, "model", self.evaluate(with_control=True))

    def take_steps(self, log: Log) -> None:
        clock = Stopwatch()
        with StopRequest() as stop:
            try:
                while self.step < self.settings.total_steps:
                    if self.evaluate and self._due(self.settings.eval_interval):
                        evaluation = self.evaluate(with_control=False, before_batch=partial(self._heed, stop))
                        log.log_eval(self.step, "model", evaluation)
                    self.take_step(log, clock, stop)
                    if self.step == self.settings.total_steps or self._due(self.settings.checkpoint_interval):
                        self.save(log)
                    self._heed(stop)
            except (BadRow, LastingFault, Interrupted):  # every rank meets these at the same point
                self.save(log)
                raise

    def take_step(self, log: Log, clock: Stopwatch, stop: StopRequest) -> None:
        collector, step = self.collector, self.step + 1
        algorithm = self.warm_start if step <= self.settings.sft_steps else self.algorithm
        with clock.phase("rollout"):
            groups = collector.collect(algorithm, self.step)
        self._heed(stop)
        skipped = {"data/skipped_rows": collector.sampler.skipped}
        collector.while_training(algorithm, step if step < self.settings.total_steps else None)
        metrics = self.learn(algorithm, groups, clock)
        with clock.phase("rollout"):
            collector.trained()
        self.step = step
        if not algorithm.needs.demonstrations:
            metrics |= collector.curriculum.observe(groups, step)
        try:
            with clock.phase("sync"):
                collector.rollout.sync_weights(step, self.backend)
        finally:  # the step is done even if the engine is lost
            log.log_step(step, groups, metrics | skipped | clock.lap())
        self.guards.check(groups, metrics)

    def learn(self, algorithm: Algorithm, groups: list[Group], clock: Stopwatch) -> Metrics:
        if algorithm.settings.dynamic_sampling_rounds:
            groups = sorted(groups, key=algorithm.is_informative, reverse=True)[: self.settings.groups_per_batch]
        with clock.phase("score"):
            old = self.backend.score(groups) if algorithm.needs.old_logprobs else None
            reference = self.backend.score(groups, reference=True) if algorithm.needs.reference else None
        metrics = algorithm.advantages(groups, old, reference)
        critic_only = 0 <= self.step - self.settings.sft_steps < algorithm.settings.critic_warmup_steps
        loss = partial(algorithm.loss, critic_only=critic_only)
        with clock.phase("update"):
            mini_batches = algorithm.mini_batches(groups, derive_seed(self.seed, "mini-batches", self.step))
            updates = [self.backend.update(batch, loss, self.step + 1, critic_only) for batch in mini_batches]
        means = {key: fmean(update[key] for update in updates) for key in (updates[0] if updates else ())}
        return {"loss/total": 0.0, "grad_norm": 0.0} | metrics | means | parity(groups, self.step)

    def save(self, log: Log) -> None:
        if self.step:
            log.flush()
            self.checkpoints.save(self.step, self.collector.state_dict(), self.backend.save)
            log.checkpoint_saved()
            barrier()  # a rank that went on to raise would end the job while the first one writes

    def restore(self, folder: Path, state: dict[str, Any]) -> None:
        """The weights follow in `run`, after any baseline that the folder lacks."""
        self.step, self.resumed = state["step"], folder
        self.collector.load_state_dict(state)

    def _heed(self, stop: StopRequest) -> None:
        if number := max(all_gather(stop.number)):
            saved = f"step {self.step} is saved" if self.step else "no step had finished"
            raise Interrupted(number, f"interrupted: {saved}")

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.step > 0 and self.step % interval == 0
