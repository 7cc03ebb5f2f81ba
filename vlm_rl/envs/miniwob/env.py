"""`env=agent` whose program gets a MiniWoB++ task in place of the row."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

from PIL import Image

from vlm_rl.envs.agent import AgentEnv
from vlm_rl.envs.grounding.coordinates import Coordinates
from vlm_rl.envs.miniwob.actions import SCREENSHOT_SIZE, Action, Page
from vlm_rl.envs.options import require_number
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Row, Task


@dataclass
class WebTask:
    """One episode of one task."""

    name: str
    seed: int
    max_steps: int
    coordinates: Coordinates  # between the model's own convention and the screenshot's pixels
    _page_after: Callable[[tuple[Action, ...]], Page] = field(repr=False)
    _actions: tuple[Action, ...] = ()

    def look(self) -> Page:
        return self._page_after(self._actions)

    def act(self, action: Action) -> Page:
        self._actions += (action,)
        return self.look()


class MiniWoBEnv(AgentEnv):
    """A row's seed chooses the task among `tasks`, and the task's page."""

    needs_viewer = True

    def __init__(
        self,
        program: str | None,
        tasks: Sequence[str],
        max_steps: int,
        browsers: int,
        expert: str | None = None,
        max_request_mb: float = 64,
    ) -> None:
        if missing := [name for name in ("miniwob", "openai") if find_spec(name) is None]:
            raise UserError(f"env=miniwob needs the {missing[0]} package: pip install 'vlm_rl[miniwob]'")
        from vlm_rl.envs.miniwob.browser import TASKS
        from vlm_rl.envs.miniwob.pool import shared_pool

        super().__init__(program, expert, max_request_mb)
        require_number("env.max_steps", max_steps, at_least=1, whole=True)
        require_number("env.browsers", browsers, at_least=1, whole=True)
        if isinstance(tasks, str) or not isinstance(tasks, Sequence) or not tasks:
            raise UserError(f"env.tasks must be a list, such as [click-button,click-link], not {tasks!r}")
        if unknown := [str(name) for name in tasks if name not in TASKS]:
            close = ", ".join(difflib.get_close_matches(unknown[0], TASKS, cutoff=0))
            raise UserError(f"env.tasks: MiniWoB++ has no task {unknown[0]!r}. The nearest names are {close}")
        self._tasks, self._max_steps, self._pool = tasks, max_steps, shared_pool(browsers, os.getpid())
        self._pool.page(tasks[0], 0)  # a browser that cannot start is reported before the model loads
        agent = self._program
        self._program = lambda task, endpoint: agent(self._web_task(task), endpoint)
        if teacher := self._expert:
            self._expert = lambda task: teacher(self._web_task(task))

    def check(self, row: Row) -> Any:
        if type(seed := row.extra_info.get("seed")) is not int:
            raise BadRow(f"env=miniwob needs a whole number in extra_info.seed, not {seed!r}: see data=starts")

    def _web_task(self, task: Task) -> WebTask:
        assert self.viewer
        seed = task.row.extra_info["seed"]
        name = self._tasks[seed % len(self._tasks)]
        seen = self.viewer.size_seen(Image.new("RGB", SCREENSHOT_SIZE))
        coordinates = Coordinates(self.viewer.coordinates, SCREENSHOT_SIZE, seen)
        return WebTask(name, seed, self._max_steps, coordinates, partial(self._pool.page, name, seed))
