"""Keeps each env within its concurrency over all the batches under way, and closes every episode that it opens."""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any, NamedTuple

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.hosting import close_all
from vlm_rl.envs.per_episode import OpenEpisode, PerEpisode
from vlm_rl.envs.stepping import EnvRunner
from vlm_rl.types import Observation, Prompt, Task
from vlm_rl.utils.background import in_background
from vlm_rl.utils.event_loop import SharedSemaphore, until_done


class Opened(NamedTuple):
    runner: EnvRunner
    state: Any
    messages: Observation
    tokens: Prompt | None = None  # of the messages, without digests, if the row check has made them


class _Limits(NamedTuple):
    calls: SharedSemaphore
    episodes: SharedSemaphore  # of an `EpisodeEnv`, that are open


class _Reservation(NamedTuple):
    """One episode's share of the places that its group has asked for."""

    batch: object
    semaphore: SharedSemaphore
    granted: Future[None]
    places: int


class EnvPool:
    def __init__(self, envs: Mapping[str, BaseEnv]) -> None:
        self._envs, self._limits = envs, dict[tuple[str, int], _Limits]()
        self._open: dict[OpenEpisode, _Reservation] = {}
        self._lock, self.is_closed = Lock(), False

    def runner(self, name: str, env: BaseEnv | None = None) -> EnvRunner:
        """For the env of that name, or for `env`, which is one of its episodes."""
        return EnvRunner(env or self._envs[name], self._limits_of(name).calls, self._envs[name].concurrency > 1)

    async def open(self, task: Task, count: int, batch: object) -> list[Opened]:
        """A group's episodes, which open together. Those that are not closed one by one are left to `close_batch`."""
        env, limits = self._envs[task.env], self._limits_of(task.env)
        if not isinstance(env, PerEpisode):  # its resets come one at a time
            reset = task.checked.take() or await EnvRunner(env, limits.calls).reset(task)
            return [Opened(self.runner(task.env), *reset)] * count
        episodes = [OpenEpisode(env) for _ in range(count)]
        with self._lock:
            if self.is_closed:
                raise RuntimeError("the rollout was closed")
            places = 2 if task.images_from else 1  # the image control also runs the other row's episode
            granted = limits.episodes.request(count * places)
            self._open |= dict.fromkeys(episodes, _Reservation(batch, limits.episodes, granted, places))
        await until_done(granted)
        granted.result()
        runners = [self.runner(task.env, episode) for episode in episodes]
        resets = await asyncio.gather(*(runner.reset(task) for runner in runners))
        return [Opened(runner, *reset) for runner, reset in zip(runners, resets, strict=True)]

    async def close_episode(self, runner: EnvRunner) -> None:
        if isinstance(episode := runner.env, OpenEpisode):
            await until_done(in_background(episode.close)) if runner.overlap else episode.close()
            with self._lock:
                if held := self._open.pop(episode, None):
                    held.semaphore.release(held.places)

    def close_batch(self, batch: object) -> None:
        """It needs no event loop, which Ctrl-C may have left in any state. None stands for every batch."""
        with self._lock:
            left = {one: self._open.pop(one) for one, held in list(self._open.items()) if batch in (held.batch, None)}
        opened = {one: held for one, held in left.items() if not held.granted.cancel()}
        close_all(episode.close for episode in opened)
        for held in opened.values():
            held.semaphore.release(held.places)

    def close(self) -> None:
        self.is_closed = True
        self.close_batch(None)
        for env in self._envs.values():
            env.rewards.close()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Within the block, this thread may make one call, and open one episode, of any env."""
        # A loop that waits for an env with a concurrency of 1 releases nothing else meanwhile, so those come last.
        limits = [self._limits_of(name) for name in sorted(self._envs, key=lambda name: -self._envs[name].concurrency)]
        with ExitStack() as held:
            for semaphore in [one.episodes for one in limits] + [one.calls for one in limits]:
                held.enter_context(semaphore.requested(first=True)).result()
            yield

    def _limits_of(self, name: str) -> _Limits:
        size = self._envs[name].concurrency
        return self._limits.setdefault((name, size), _Limits(SharedSemaphore(size), SharedSemaphore(size)))
