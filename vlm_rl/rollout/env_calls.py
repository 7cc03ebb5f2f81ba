"""The envs' side of one rollout: where their calls run, how many at once, and that every episode is closed."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, TypeVar

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.per_episode import OpenEpisode, PerEpisode, close_all
from vlm_rl.envs.stepping import reset_env
from vlm_rl.types import Observation, Task
from vlm_rl.utils.routines import Room, Routine, Workers, all_of, finished

Result = TypeVar("Result")


class Opened(NamedTuple):
    env: BaseEnv  # that plays this episode
    state: Any
    messages: Observation


class EnvCalls:
    """An env with a concurrency of 1 is called on the rollout's own thread, in an order that no timing changes."""

    def __init__(self, envs: Mapping[str, BaseEnv]) -> None:
        self._envs = envs
        self._workers = {name: Workers(env.concurrency) for name, env in envs.items() if env.concurrency > 1}
        self._rooms = {name: Room(env.concurrency) for name, env in envs.items()}
        self._open: set[OpenEpisode] = set()
        self._lock, self._closed = Lock(), False

    @property
    def overlap(self) -> bool:
        return bool(self._workers)

    def submit(self, name: str, call: Callable[[], Result]) -> Future[Result]:
        if self._closed:
            raise RuntimeError("the rollout was closed")
        return self._workers[name].submit(call) if name in self._workers else finished(call())

    def open(self, task: Task, count: int) -> Generator[Future[Any], Any, list[Opened]]:
        """A group's episodes, which open together."""
        env = self._envs[task.env]
        if not isinstance(env, PerEpisode):
            return [Opened(env, *reset_env(env, task, in_group=True))] * count
        yield self._rooms[task.env].take(count)
        own = [OpenEpisode(env) for _ in range(count)]
        with self._lock:
            self._open.update(own)
        resets = yield from all_of(self.submit(task.env, partial(reset_env, one, task, in_group=True)) for one in own)
        return [Opened(one, *reset) for one, reset in zip(own, resets, strict=True)]

    def end(self, name: str, env: BaseEnv) -> Routine:
        if isinstance(env, OpenEpisode):
            yield self.submit(name, env.close)
            with self._lock:
                self._open.discard(env)
            self._rooms[name].give_back(1)

    def close(self) -> None:
        with self._lock:
            self._closed, left = True, list(self._open)
        for workers in self._workers.values():
            workers.close()
        close_all(left)
