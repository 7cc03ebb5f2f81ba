"""The seam for an env that holds something of its own, such as a simulator or a browser."""

from collections.abc import Sequence
from typing import Any, ClassVar

from vlm_rl.envs.base import label_as_reply
from vlm_rl.envs.model_aware import Viewer
from vlm_rl.types import Group, Metrics, Reply, Row, Task
from vlm_rl.utils.targets import load_target


class EpisodeEnv:
    """One is built for each episode, and is free to change itself. Its methods may be `async`.

    The constructor and all methods of one object are called on one thread, which is its own.
    """

    concurrency: ClassVar[int] = 64  # episodes open at once on a rank; the config key of that name sets it
    call_timeout: ClassVar[float | None] = 600.0
    costly: ClassVar[bool] = False
    ends_at_turn_limit: ClassVar[bool] = False
    needs_viewer: ClassVar[bool] = False  # as in `ModelAwareEnv`
    is_checked_by_reset: ClassVar[bool] = True
    shows_row: ClassVar[bool] = True
    viewer: Viewer | None = None  # set before the constructor runs, once a model is opened
    _loaded_targets: dict[str, Any]  # by config key; also set before the constructor, and shared by all episodes

    def reset(self, task: Task) -> Any:
        """The first observation. A group's episodes get the same task, and share their prompt if they open alike."""
        return task.row.messages

    def step(self, reply: Reply) -> Any:
        """The next observation, reward, done and info. By default it ends, and `env.rewards` score the reply.

        At the end, a text in place of the reward is an answer, which `env.rewards` score in place of the reply.
        """
        return None, 0.0, True, {}

    def close(self) -> Any:
        """Called once, however the episode ends: also if `reset` failed, or while an overdue call still hangs."""

    def check(self, row: Row) -> Any:
        """As `BaseEnv.check`, on an object that runs no episode."""

    def demonstrate(self, task: Task) -> Any:
        """As `BaseEnv.demonstrate`, on an object that runs no episode."""
        return [label_as_reply(task.row)]

    @classmethod
    def summarize(cls, groups: Sequence[Group]) -> Metrics:
        return {}

    def _load_once(self, target: str, key: str) -> Any:
        """For the constructor. A file that is edited during a run must not change its later episodes."""
        loaded = vars(self).setdefault("_loaded_targets", {})
        if key not in loaded:
            loaded[key] = load_target(target, key)
        return loaded[key]
