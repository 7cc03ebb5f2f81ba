"""Calling an env that may be a user's own, so that a fault or a hang costs one episode."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from vlm_rl.envs.base import BaseEnv, as_observation
from vlm_rl.envs.per_episode import name_of
from vlm_rl.errors import UserError
from vlm_rl.types import Group, Message, Observation, Reply, Task, Transition, text_of
from vlm_rl.utils.alarms import watching_for_alarms
from vlm_rl.utils.background import Overdue, within
from vlm_rl.utils.targets import describe_error

Result = TypeVar("Result")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class FailedReset:
    """The state of episodes that could not begin. Their first step fails."""

    reason: str

    @property
    def opening(self) -> tuple["FailedReset", Observation]:
        return self, as_observation("The env failed to reset.")


def reset_env(env: BaseEnv, task: Task, in_group: bool = False) -> tuple[Any, Observation]:
    """`env.reset` with its observation as messages. If it raises or hangs, the state is a `FailedReset`.

    With `in_group`, the caller promises to call `score_group` once the episodes have ended.
    """
    try:
        state, observation = within_limit(env, lambda: env.reset(replace(task, in_group=True) if in_group else task))
        return state, _with_system_prompt(as_observation(observation), task.row.system_prompt)
    except (Exception, SystemExit) as error:
        return FailedReset(_with_hint(_reason_or_raise(env, "reset", error))).opening


def ideal_replies(env: BaseEnv, task: Task) -> Sequence[str] | FailedReset:
    """`env.demonstrate`. If it raises or hangs, the episode cannot begin."""
    try:
        return within_limit(env, lambda: env.demonstrate(task))
    except (Exception, SystemExit) as error:
        return FailedReset(_with_hint(_reason_or_raise(env, "demonstrate", error)))


def step_env(env: BaseEnv, state: Any, reply: Reply) -> Transition:
    """`env.step` with its result in canonical form. If it raises or hangs, the reward is None and `info` says why."""
    if isinstance(state, FailedReset):
        return Transition(state, (), None, True, {"error": state.reason})
    try:
        state, observation, reward, done, info = within_limit(env, lambda: env.step(state, reply))
        if reward is not None and not math.isfinite(reward := float(reward)):
            raise ValueError(f"the reward is {reward}")
        transition = Transition(state, as_observation(observation), reward, bool(done), dict(info or {}))
    except (Exception, SystemExit) as error:
        transition = Transition(state, (), None, True, {"error": _reason_or_raise(env, "step", error)})
    if transition.reward is None and (reason := transition.info.get("error")):
        return transition._replace(info={**transition.info, "error": _with_hint(str(reason))})
    return transition


def score_group(env: BaseEnv, group: Group) -> None:
    """Add the rewards that compare a group's last replies. Episodes that have failed take no part."""
    episodes = [episode for episode in group.episodes if episode.turns and not episode.failed]
    if not env.rewards.scores_groups or not episodes:
        return
    replies = [episode.turns[-1].reply for episode in episodes]
    try:
        with env.rewards.turns:
            results = within_limit(env, lambda: env.rewards.of_group(replies, group.task))
    except (Exception, SystemExit) as error:
        results = [(None, {"error": _reason_or_raise(env, "rewards", error)})] * len(episodes)
    for episode, (reward, info) in zip(episodes, results, strict=True):
        last = episode.turns[-1]
        total = None if reward is None else (last.reward or 0.0) + reward
        episode.turns[-1] = replace(last, reward=total, info={**last.info, **info})
        episode.stop_reason = "error" if reward is None else episode.stop_reason


def within_limit(env: BaseEnv, call: Callable[[], Result]) -> Result:
    """`call()` on a thread of its own, which is given up with a `TimeoutError` after `env.call_timeout` seconds."""
    if env.call_timeout is None:
        return call()

    def run() -> Result:
        with watching_for_alarms() as attempts:
            result = call()
        if attempts:  # it swallowed the error, so its result is not to be trusted
            raise ValueError("it sets an alarm signal, which only the main thread can")
        return result

    try:
        return within(env.call_timeout, run)
    except Overdue as error:
        message = f"{error}; if it needs longer, raise +env.call_timeout"
    log.warning(f"{name_of(env)}: {message}")
    raise TimeoutError(message)


def _with_system_prompt(messages: Observation, text: str) -> Observation:
    """An env that writes its own prompt gets `data.system_prompt` too."""
    has_it = not text or any(message.role == "system" and text in text_of((message,)) for message in messages)
    return messages if has_it else (Message("system", (text,)), *messages)


def _reason_or_raise(env: BaseEnv, method: str, error: BaseException) -> str:
    """A `UserError` is the env's way to stop the run. Any other costs an episode, for the reason returned."""
    if isinstance(error, UserError):
        raise error
    return f"{name_of(env)}.{method}: {describe_error(error)}"


def _with_hint(reason: str) -> str:
    """Alarm signals and SQLite connections, among others, refuse to work on another thread."""
    return f"{reason}. To stay on the calling thread, set +env.call_timeout=null" if "thread" in reason else reason
