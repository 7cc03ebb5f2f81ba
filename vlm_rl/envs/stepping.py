"""Calling an env that may be a user's own, so that a fault or a hang costs one episode."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from vlm_rl.envs.base import BaseEnv, as_observation, with_system_prompt
from vlm_rl.envs.per_episode import name_of
from vlm_rl.envs.rewards import Scored
from vlm_rl.errors import UserError
from vlm_rl.types import OUTAGE, UNSCORED, Episode, Group, Observation, Reply, Task, Transition
from vlm_rl.utils.event_loop import SharedSemaphore, outside_any_loop, run_now, until_done
from vlm_rl.utils.targets import describe_error
from vlm_rl.utils.user_calls import Call, Overdue, uncancelled

Result = TypeVar("Result")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class FailedReset:
    """The state of episodes that could not begin. Their first step fails."""

    reason: str

    @property
    def opening(self) -> tuple["FailedReset", Observation]:
        return self, as_observation("The env failed to reset.")


class EnvRunner:
    """Each method is the env's own, with its result in canonical form, and with a fault or a hang as a failure.

    `calls` limits the calls at once. With `overlap`, other coroutines go on during a call. Without it no method
    ever waits for the event loop, so calls come in an order that no timing changes.
    """

    def __init__(self, env: BaseEnv, calls: SharedSemaphore | None = None, overlap: bool = False) -> None:
        self.env, self._calls, self.overlap = env, calls or SharedSemaphore(1), overlap

    async def reset(self, task: Task, in_group: bool = True) -> tuple[Any, Observation]:
        """On a failure, the state is a `FailedReset`. With `in_group`, the caller promises to call `score_group`."""

        def reset() -> tuple[Any, Observation]:
            state, observation = self.env.reset(replace(task, in_group=True) if in_group else task)
            return state, with_system_prompt(as_observation(observation), task.row.system_prompt)

        try:
            return await self._call(reset)
        except (Exception, SystemExit) as error:
            return FailedReset(_with_hint(_reason_or_raise(self.env, "reset", error))).opening

    async def step(self, state: Any, reply: Reply) -> Transition:
        """On a failure, the reward is None and `info` says why."""

        def step() -> Transition:
            next_state, observation, reward, done, info = self.env.step(state, reply)
            if reward is not None and not math.isfinite(reward := float(reward)):
                raise ValueError(f"the reward is {reward}")
            return Transition(next_state, as_observation(observation), reward, bool(done), dict(info or {}))

        if isinstance(state, FailedReset):
            return Transition(state, (), None, True, {"error": state.reason})
        try:
            transition = await self._call(step)
        except (Exception, SystemExit) as error:
            transition = Transition(state, (), None, True, {"error": _reason_or_raise(self.env, "step", error)})
        if transition.reward is None and (reason := transition.info.get("error")):
            return transition._replace(info={**transition.info, "error": _with_hint(str(reason))})
        return transition

    async def score_group(self, group: Group, group_size: int | None = None) -> None:
        """Settle what can be known only once a group's episodes have ended. Those that have failed take no part.

        A control that stands in for groups of another size gives `group_size`, to be scored by the same parts.
        """
        for episode in _scored(group):
            episode.played_out = self.env.ends_at_turn_limit and episode.stop_reason == "turns"
            if outage := episode.info.get(OUTAGE):
                _add(episode, None, {"error": outage})
        await self._score_unanswered(group)
        await self._score_together(group, group_size or len(group.episodes))

    async def _score_unanswered(self, group: Group) -> None:
        """Otherwise never answering would earn 0, which beats a wrong answer where that earns less."""
        keys = {f"reward/{name}" for name in self.env.rewards.weights}
        if keys and (unanswered := [one for one in _scored(group) if one.ended_early and not keys & one.info.keys()]):
            [result] = await self._call_rewards(lambda: [self.env.rewards.of_no_answer(group.task)], 1)
            for episode in unanswered:
                _add(episode, *result)

    async def _score_together(self, group: Group, size: int) -> None:
        rewards = self.env.rewards
        if not rewards.scores_groups or not (episodes := _scored(group)):
            return
        replies = [episode.answer for episode in episodes]
        results = await self._call_rewards(lambda: rewards.of_group(replies, group.task, size), len(replies))
        for episode, (reward, info) in zip(episodes, results, strict=True):
            earlier = dict(episode.turns[-1].info)
            is_paid_by_parts = earlier.pop(UNSCORED, None) and not episode.reward  # the env left this reply to them
            episode.turns[-1] = replace(episode.turns[-1], info=earlier)
            fault = is_paid_by_parts and rewards.lack_of_score(info.get(UNSCORED, ()), group.task, size)
            _add(episode, *((None, info | {"error": fault}) if fault else (reward, info)))

    async def _call_rewards(self, work: Callable[[], Sequence[Scored]], count: int) -> Sequence[Scored]:
        try:
            return await self._call(work)
        except (Exception, SystemExit) as error:
            return [(None, {"error": _reason_or_raise(self.env, "rewards", error)})] * count

    async def _call(self, work: Callable[[], Result]) -> Result:
        with self._calls.requested() as granted:
            if not self.overlap:
                granted.result()
                return within_limit(self.env, work)
            await until_done(granted)
            call = Call(work, self.env.call_timeout)
            try:
                for seconds in call.waits():
                    await until_done(call.future, seconds)
            except BaseException:
                call.cancel()
                raise
            return _result(self.env, call)


def reset_env(env: BaseEnv, task: Task, in_group: bool = False) -> tuple[Any, Observation]:
    return run_now(EnvRunner(env).reset(task, in_group))


def step_env(env: BaseEnv, state: Any, reply: Reply) -> Transition:
    return run_now(EnvRunner(env).step(state, reply))


def score_group(env: BaseEnv, group: Group, group_size: int | None = None) -> None:
    run_now(EnvRunner(env).score_group(group, group_size))


def ideal_replies(env: BaseEnv, task: Task) -> Sequence[str] | FailedReset:
    """`env.demonstrate`. If it raises or hangs, the episode cannot begin."""
    try:
        return within_limit(env, lambda: env.demonstrate(task))
    except (Exception, SystemExit) as error:
        return FailedReset(_with_hint(_reason_or_raise(env, "demonstrate", error)))


def charge_unplayed_turns(episode: Episode, max_turns: int) -> None:
    """For an episode that was cut off before its env was done: each turn left costs what its last one did."""
    if (cost := episode.turns[-1].reward or 0.0) < 0:
        _add(episode, cost * max(max_turns - len(episode.turns), 0), {})


def within_limit(env: BaseEnv, work: Callable[[], Result]) -> Result:
    """`work()`, which is given up with a `TimeoutError` after `env.call_timeout`. With no limit, on this thread."""
    if env.call_timeout is not None:
        return _result(env, Call(work, env.call_timeout))
    with outside_any_loop():
        return uncancelled(work)


def _result(env: BaseEnv, call: Call[Result]) -> Result:
    try:
        return call.result()
    except Overdue as error:
        message = f"{error}; if it needs longer, raise +env.call_timeout"
    log.warning(f"{name_of(env)}: {message}")
    raise TimeoutError(message)


def _scored(group: Group) -> list[Episode]:
    return [episode for episode in group.episodes if episode.turns and not episode.failed]


def _add(episode: Episode, reward: float | None, info: Mapping[str, Any]) -> None:
    """To its last turn. None makes it fail."""
    last = episode.turns[-1]
    total = None if reward is None else (last.reward or 0.0) + reward
    episode.turns[-1] = replace(last, reward=total, info={**last.info, **info})
    episode.stop_reason = "error" if reward is None else episode.stop_reason


def _reason_or_raise(env: BaseEnv, method: str, error: BaseException) -> str:
    """A `UserError` is the env's way to stop the run. Any other costs an episode, for the reason returned."""
    if isinstance(error, UserError):
        raise error
    return f"{name_of(env)}.{method}: {describe_error(error)}"


def _with_hint(reason: str) -> str:
    """Alarm signals and SQLite connections, among others, refuse to work on another thread."""
    fix = "set +env.call_timeout=null" + ", and that part's processes=0" * reason.startswith("env.rewards.")
    return f"{reason}. To stay on the calling thread, {fix}" if "thread" in reason else reason
