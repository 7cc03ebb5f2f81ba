"""The loop. Every rank runs it, on its own groups."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.algorithms.views import View
from vlm_rl.backends.backend import Backend
from vlm_rl.backends.learner import Learner
from vlm_rl.callbacks import Callbacks
from vlm_rl.checkpoint.saving import Checkpoints
from vlm_rl.errors import Interrupted, SaveFailed
from vlm_rl.evaluation import Evaluation
from vlm_rl.evaluation.storage import record_evaluation
from vlm_rl.guards import Guards
from vlm_rl.rollout.collector import Collector
from vlm_rl.settings import TrainerSettings
from vlm_rl.tracking.run_log import Log, log_step
from vlm_rl.utils.collectives import all_gather, barrier, broadcast, is_on_all_ranks, shared_errors
from vlm_rl.utils.signals import StopRequest, check_for_interrupt
from vlm_rl.utils.timing import Stopwatch, lap
from vlm_rl.warm_start import WarmStart

logger = logging.getLogger(__name__)


Evaluate = Callable[[bool], Evaluation]  # its argument says whether to run the controls too


@dataclass
class Trainer:
    settings: TrainerSettings
    seed: int
    collector: Collector
    algorithm: Algorithm
    warm_start: WarmStart
    backend: Backend
    guards: Guards
    checkpoints: Checkpoints
    evaluate: Evaluate | None
    step: int = 0  # finished steps
    resumed: Path | None = None
    views: Sequence[View] = ()
    callbacks: Callbacks = field(default_factory=lambda: Callbacks({}))

    def run(self, log: Log) -> None:
        with closing(self.collector):
            self._revisit_earlier_models(log)
            if self.resumed:
                self._load_weights(self.resumed)
            self.collector.rollout.sync_weights(self.step, self.backend)
            self.take_steps(log)
            names = ["warm_start"] * (0 < self.warm_start.last_step == self.step)  # then no RL step followed it
            self._evaluate(log, self.step, *names, "model", with_control=True)

    def take_steps(self, log: Log) -> None:
        settings = self.settings
        self.collector.total_steps = settings.total_steps
        with Stopwatch().running(), self._saving_on_exit(log):
            while not self.is_finished(log.training_seconds):
                names = ["model"] * self._due(settings.eval_interval)
                if self.warm_start.ends_at(self.step):
                    self.save(log)
                    self.warm_start.end(self.checkpoints.folder_of(self.step))
                    names.insert(0, "warm_start")
                if names:
                    self._evaluate(log, self.step, *names)
                self.train_step(log)
                if self.checkpoints.is_overdue(settings.checkpoint_minutes) or self._due(settings.checkpoint_interval):
                    self.save(log)
            self.save(log)

    def is_finished(self, training_seconds: float) -> bool:
        """The first rank's time counts."""
        minutes = self.settings.max_minutes
        is_out_of_time = minutes is not None and broadcast(training_seconds >= 60 * minutes)
        return is_out_of_time or self.step >= self.settings.total_steps

    def train_step(self, log: Log) -> None:
        lap()  # evaluations and checkpoints are not part of a step's time
        collector, warm_start = self.collector, self.warm_start
        algorithm, views = (warm_start.algorithm, ()) if self.step < warm_start.steps else (self.algorithm, self.views)
        learner = Learner(algorithm, self.backend, self.seed, self.step, self.settings.sft_steps, views)

        tasks = collector.next_tasks(self.step)
        groups = collector.roll_out(tasks, algorithm, self.step)
        with collector.training(algorithm, self.step):
            scores = learner.score(groups, collector.probes)
            batch = learner.advantages(groups, scores)
            metrics = learner.update(batch)
        self.step += 1
        if algorithm is warm_start.algorithm:
            warm_start.last_step = self.step
        metrics |= collector.observe(groups, algorithm, self.step)
        groups = groups.with_advantages(batch.mean_advantages)
        try:
            metrics |= self.callbacks.on_step(self.step, metrics, groups)
            collector.rollout.sync_weights(self.step, self.backend)
        finally:  # the step is done even if the engine is lost
            log_step(log, self.step, groups, metrics)
        self.guards.check_weights(self.backend.weight_growth(), self.step)
        self.guards.check(groups.summaries, metrics)

    def save(self, log: Log) -> None:
        """Weights that have diverged, or are under suspicion, never take a sound checkpoint's place."""
        checkpoints, step = self.checkpoints, self.step
        if not step or checkpoints.has(step):
            return
        state = self.collector.state_dict() | self.warm_start.state_dict()
        try:
            state |= self.callbacks.state_dict()
            with shared_errors():
                log.flush()
        finally:  # the weights matter more than the callbacks' state and the logs
            if self.guards.has_diverged(self.backend.weight_growth()):
                checkpoints.save_diverged(step, state, self.backend.save)
            else:
                checkpoints.save(step, state, self.backend.save)
                if not self.guards.suspicious:
                    checkpoints.prune()
        with shared_errors():
            log.checkpoint_saved()
        if checkpoints.has(step):
            self.callbacks.on_save(step, checkpoints.folder_of(step))

    def restore(self, folder: Path, state: dict[str, Any]) -> None:
        """The weights follow in `run`, after any baseline that the folder lacks."""
        self.step, self.resumed = state["step"], folder
        self.collector.load_state_dict(state)
        self.callbacks.load_state_dict(state)
        self.warm_start.restore(folder, state)

    def _revisit_earlier_models(self, log: Log) -> None:
        """For the KL reference, and for the evaluations that the run lacks, as it does after a change of scoring."""

        def lacks(name: str) -> bool:
            return self.evaluate is not None and broadcast(log.evaluation_of(name) is None)

        def evaluate(step: int, name: str) -> None:
            self.collector.rollout.sync_weights(step, self.backend)
            self._evaluate(log, step, name)

        if lacks("baseline"):
            evaluate(0, "baseline")
        if self.warm_start.end_again(lacks("warm_start")):
            evaluate(self.warm_start.last_step, "warm_start")
        if self.evaluate and (best := self.checkpoints.former_best()):
            self.backend.load(self.checkpoints.folder_of(best), with_optimizer=False)
            evaluate(best, "model")

    def _load_weights(self, folder: Path) -> None:
        """A checkpoint that an earlier release saved may have diverged."""
        self.backend.load(folder)
        if self.guards.has_diverged(growth := self.backend.weight_growth()):
            self.checkpoints.set_aside(folder)
            self.guards.check_weights(growth, self.step)

    @contextmanager
    def _saving_on_exit(self, log: Log) -> Iterator[None]:
        """Save the finished steps if an interrupt or an error ends the block."""
        with StopRequest() as request:
            try:
                yield
                check_for_interrupt()
            except Interrupted as stop:
                self.save(log)
                saved = f"step {self.step} is saved" if self.step else "no step had finished"
                raise Interrupted(stop.args[0], f"interrupted: {saved}") from None
            except BaseException as error:
                is_second_ctrl_c = request.number and isinstance(error, KeyboardInterrupt)
                can_save = is_on_all_ranks(error) and not isinstance(error, SaveFailed)
                if self.step and can_save and not is_second_ctrl_c:
                    self._save_before_failing(log)
                raise

    def _save_before_failing(self, log: Log) -> None:
        if any(all_gather(self.backend.last_step > self.step)):
            logger.warning(
                f"Step {self.step + 1} had begun to change the weights, so they are not saved. "
                "The same command resumes from the last checkpoint, if there is one."
            )
            return
        try:
            self.save(log)
        except Exception as error:  # it must not hide the one that ended the run
            if not is_on_all_ranks(error):
                raise
            logger.warning(f"While saving: {error}")
        else:
            logger.warning(f"Step {self.step} is saved.")
        barrier()  # a rank that went on to raise would end the job before the first has said so

    def _evaluate(self, log: Log, step: int, *names: str, with_control: bool = False) -> None:
        """Evaluate once, and record the results under each of `names`."""
        if self.evaluate:
            self.collector.finish_sampling()
            evaluation = self.evaluate(with_control)
            supervised = step if self.algorithm.needs.demonstrations else min(step, self.warm_start.last_step)
            if supervised:
                evaluation.results |= {"supervised_steps": supervised, "rl_steps": step - supervised}
            for name in names:
                record_evaluation(log, step, name, evaluation)
            if step:
                if step == self.step and self.checkpoints.would_be_best(step):
                    self.save(log)
                self.checkpoints.link_best()
            self.callbacks.on_eval(step, evaluation.results)

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.step > 0 and self.step % interval == 0
