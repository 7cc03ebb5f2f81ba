"""A draw of which every rank gets all."""

from typing import Any

from vlm_rl._compat import is_replaced
from vlm_rl.data.sampler import Priority, TaskSampler
from vlm_rl.types import Stage, Task
from vlm_rl.utils.collectives import ALONE, shared_errors, world


def draw(self: TaskSampler, count: int, stage: Stage, priority: Priority | None = None) -> list[Task]:
    return list(self._draw(count, stage, priority, ALONE).values())


def _share_of_own_draw(self: Any, count: int, stage: Stage, priority: Priority | None = None) -> dict[int, Task]:
    with shared_errors():
        tasks = self.draw(count, stage, priority)
    return {slot: tasks[slot] for slot in world().share(len(tasks))}


def reroute(sampler: TaskSampler) -> Any:
    return _share_of_own_draw if is_replaced(sampler, "draw") else None
