"""Where the loop's groups come from: sampled on demand, or a step ahead while the last batch trains."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.data.curriculum import Curriculum
from vlm_rl.data.sampler import TaskSampler
from vlm_rl.errors import BadRow
from vlm_rl.rollout.episodes import Rollout
from vlm_rl.tracking.metrics import summary_of
from vlm_rl.types import Group, GroupSummary, Metrics, Rollouts, Task
from vlm_rl.utils.collectives import world
from vlm_rl.utils.signals import heed_stop_request
from vlm_rl.utils.timing import timed

Share = dict[int, Task]  # this rank's tasks, by slot


@dataclass
class Collector:
    """Every rank makes every call. A `step` counts the steps finished before it."""

    sampler: TaskSampler
    curriculum: Curriculum
    rollout: Rollout
    size: int
    overlap: bool = False
    _ahead: tuple[Share, Future[list[Group]]] | None = None
    total_steps: int | None = None  # nothing is prefetched beyond it
    probes: list[Group] = field(default_factory=list)  # from the present weights, if the batch is from older ones

    def __post_init__(self) -> None:
        self._untrained = self._collected = self.sampler.state_dict()

    @timed("data")
    def draw(self, step: int) -> Share:
        heed_stop_request()
        if self._ahead:
            return self._ahead[0]
        tasks = self.sampler.draw_share(self.size, self.curriculum.stage(step), self.curriculum.priority)
        if step + 1 != self.total_steps:
            self.sampler.prefetch(self.size, self.curriculum.priority)
        return {slot: replace(task, progress=(step, self.total_steps or 0)) for slot, task in tasks.items()}

    def roll_out(self, tasks: Share, algorithm: Algorithm, step: int) -> Rollouts:
        """Dynamic sampling draws more, in place of the groups that have nothing to teach."""
        started, self._ahead = self._ahead[1] if self._ahead else None, None
        groups, summaries = self._play(tasks, algorithm, started)
        with timed("rollout"):
            self.probes = self.rollout.probe(list(groups.values())[:1]) if started else []
        for _ in range(algorithm.settings.dynamic_sampling_rounds):
            if sum(summary.informative for summary in summaries) >= self.size:
                break
            more, more_summaries = self._play(self.draw(step), algorithm)
            groups |= {len(summaries) + slot: group for slot, group in more.items()}
            summaries += more_summaries
        heed_stop_request()
        self._collected = self.sampler.state_dict()
        return Rollouts(groups, summaries, _chosen_slots(summaries, algorithm, self.size))

    @contextmanager
    def training(self, algorithm: Algorithm, step: int) -> Iterator[None]:
        """Around the work on the batch that `roll_out` gave."""
        self.while_training(algorithm, None if step + 1 == self.total_steps else step + 1)
        yield
        self.trained()

    def while_training(self, algorithm: Algorithm, next_step: int | None) -> None:
        """Start on the next batch, or else let the engine sleep."""
        if not self.overlap:
            self.rollout.engine.sleep()
        elif next_step is not None and not algorithm.needs.demonstrations:
            with suppress(BadRow):  # `draw` meets it again, once this step is safe
                tasks = self.draw(next_step)
                self._ahead = tasks, self.rollout.start(list(tasks.values()), algorithm.settings.group_size)

    @timed("rollout")
    def trained(self) -> None:
        """The collected batch is learned from. Waits for the one ahead, so that no episode sees two policies."""
        self._untrained = self._collected
        wait([self._ahead[1]] if self._ahead else [])

    def observe(self, rollouts: Rollouts, algorithm: Algorithm, finished_steps: int) -> Metrics:
        """Tell the curriculum how the step that has just ended went."""
        sampled = not algorithm.needs.demonstrations
        metrics = self.curriculum.observe(rollouts.summaries, finished_steps) if sampled else {}
        return metrics | {"data/skipped_rows": len(self._collected["bad_rows"])}

    def state_dict(self) -> dict[str, Any]:
        """As before the first batch that is not trained on, which a resumed run draws again."""
        return {"sampler": self._untrained, "curriculum": self.curriculum.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state["sampler"])
        self.curriculum.load_state_dict(state["curriculum"])
        self._untrained = self._collected = self.sampler.state_dict()

    def close(self) -> None:
        self.sampler.close()
        self.rollout.close()

    @timed("rollout")
    def _play(
        self, tasks: Share, algorithm: Algorithm, started: Future[list[Group]] | None = None
    ) -> tuple[dict[int, Group], list[GroupSummary]]:
        """This rank's groups, and every rank's summaries."""
        if algorithm.needs.demonstrations:
            groups = self.rollout.demonstrate(list(tasks.values()))
        else:
            groups = self.rollout.play(list(tasks.values()), algorithm.settings.group_size, started)
        summaries = (summary_of(group)._replace(informative=algorithm.is_informative(group)) for group in groups)
        return dict(zip(tasks, groups, strict=True)), world().concatenate(summaries)


def _chosen_slots(summaries: list[GroupSummary], algorithm: Algorithm, count: int) -> list[int]:
    """Dynamic sampling trains on `count` groups, the informative ones first."""
    slots = list(range(len(summaries)))
    if not algorithm.settings.dynamic_sampling_rounds:
        return slots
    return sorted(slots, key=lambda slot: not summaries[slot].informative)[:count]
