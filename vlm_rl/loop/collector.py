"""Where the loop's groups come from: sampled on demand, or a step ahead while the last batch trains."""

from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.data.curriculum import Curriculum
from vlm_rl.data.sampler import TaskSampler
from vlm_rl.errors import BadRow
from vlm_rl.rollout.episodes import Rollout
from vlm_rl.types import Group, Task
from vlm_rl.utils.collectives import all_gather, rank, shared_errors


@dataclass
class Collector:
    sampler: TaskSampler
    curriculum: Curriculum
    rollout: Rollout
    size: int
    overlap: bool = False
    _ahead: tuple[list[Task], Future[list[Group]]] | None = None

    def __post_init__(self) -> None:
        self._untrained = self._collected = self.sampler.state_dict()

    def collect(self, algorithm: Algorithm, step: int) -> list[Group]:
        """A batch of groups. Dynamic sampling draws more, in place of those that have nothing to teach."""
        tasks, started = self._ahead or (self._draw(step), None)
        self._ahead = None
        if algorithm.needs.demonstrations:
            groups = self.rollout.demonstrate(tasks)
        else:
            groups = self.rollout.play(tasks, algorithm.settings.group_size, started)
        for _ in range(algorithm.settings.dynamic_sampling_rounds):
            if sum(map(algorithm.is_informative, groups)) >= self.size:
                break
            groups += self.rollout.play(self._draw(step), algorithm.settings.group_size)
        self._collected = self.sampler.state_dict()
        return groups

    def while_training(self, algorithm: Algorithm, next_step: int | None) -> None:
        """Start on the next batch, or else let the engine sleep."""
        if not self.overlap:
            self.rollout.engine.sleep()
        elif next_step is not None and not algorithm.needs.demonstrations:
            try:
                tasks = self._draw(next_step)
            except BadRow:  # `collect` meets it again, once this step is safe
                self.sampler.load_state_dict(self._collected)
            else:
                self._ahead = tasks, self.rollout.start(tasks, algorithm.settings.group_size)

    def trained(self) -> None:
        """The collected batch is learned from. Waits for the one ahead, so that no episode sees two policies."""
        self._untrained = self._collected
        wait([self._ahead[1]] if self._ahead else [])

    def state_dict(self) -> dict[str, Any]:
        """As before the first batch that is not trained on, which a resumed run draws again."""
        return {"sampler": self._untrained, "curriculum": self.curriculum.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state["sampler"])
        self.curriculum.load_state_dict(state["curriculum"])
        self._untrained = self._collected = self.sampler.state_dict()

    def _draw(self, step: int) -> list[Task]:
        """Every rank draws the same, unless a download fails on one alone. Then the first rank's draw holds."""
        with shared_errors():
            tasks = self.sampler.draw(self.size, self.curriculum.stage(step), self.curriculum.priority)
        if len(set(all_gather(tuple(task.row.index for task in tasks)))) > 1:
            tasks, state = all_gather((tasks if rank() == 0 else [], self.sampler.state_dict()))[0]
            self.sampler.load_state_dict(state)
        return tasks
