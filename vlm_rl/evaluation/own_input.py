"""A task from the user's own image and prompt, for `vlm_rl.sample`, and envs that run with no label."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vlm_rl.data.dataset import Dataset
from vlm_rl.data.images import load_image
from vlm_rl.data.prompts import MARKER, VIDEO_MARKER, build_messages
from vlm_rl.envs.base import BaseEnv, as_observation
from vlm_rl.envs.model_aware import ModelAwareEnv, introduce
from vlm_rl.envs.stepping import step_env
from vlm_rl.errors import BadRow, UserError
from vlm_rl.settings import SampleSettings
from vlm_rl.tracking.console import notify
from vlm_rl.types import Observation, Reply, Row, Task, Transition, text_of

_ASKED = object()  # the state of an episode that the env takes no part in


class Unlabelled(ModelAwareEnv):
    """Runs an env for its prompt and turns alone. With `or_ask`, the model is simply asked if the env needs a label."""

    def __init__(self, env: BaseEnv, or_ask: bool) -> None:
        self._env, self._or_ask, self._has_warned = env, or_ask, False
        self.concurrency, self.call_timeout = env.concurrency, env.call_timeout
        self.is_checked_by_reset, self.shows_row = env.is_checked_by_reset, env.shows_row

    def reset(self, task: Task) -> tuple[Any, Observation]:
        if self.viewer:
            introduce([self._env], self.viewer)
        try:
            return self._env.reset(task)
        except Exception:
            if not self._or_ask:
                raise
            return _ASKED, task.row.messages

    def step(self, state: Any, reply: Reply) -> Transition:
        """An env that cannot go on without the label has been given its answer."""
        with suppress(BadRow):
            if state is not _ASKED:
                transition = step_env(self._env, state, reply)
                if transition.reward is None and not (self._or_ask or self._has_warned):
                    self._has_warned = True
                    notify(f"With no label, an episode ends where the env fails: {transition.info.get('error')}")
                return transition._replace(reward=0.0)
        return Transition(None, (), 0.0, True, {})


def unlabelled(env: BaseEnv, or_ask: bool = False) -> BaseEnv:
    return env if env.is_per_episode else Unlabelled(env, or_ask)


def own_task(settings: SampleSettings, envs: dict[str, BaseEnv], dataset: Dataset | None) -> Task:
    """With no `sample.truth`, the task's env in `envs` is replaced by one that needs no label."""
    name = settings.env or next(iter(envs))
    if name not in envs or (len(envs) > 1 and not settings.env):
        raise UserError(f"set sample.env to the env that should run your input: one of {', '.join(envs)}")
    first = None if dataset is None else dataset.row(0, pixels=False)
    if settings.prompt is None and first is None:
        raise UserError("""there is no data to take a prompt from: add 'sample.prompt="What is this?"'""")
    prompt = (
        text_of(first.messages).replace(MARKER, "").replace(VIDEO_MARKER, "")
        if first and settings.prompt is None
        else settings.prompt
    )
    try:
        messages = build_messages(prompt, settings.image, _load)
    except BadRow as error:
        raise UserError(f"sample.prompt: {error}") from None
    # As in a converted file, where a label with several fields is JSON.
    truth = json.dumps(settings.truth) if isinstance(settings.truth, Mapping | list) else settings.truth
    task = Task(Row(-1, messages, truth, first.data_source if first else name), name)
    if truth is None:
        envs[name] = unlabelled(envs[name], or_ask=True)
        return task
    env = envs[name]
    if dataset is None:
        env.prepare(lambda: [truth], False)
    try:
        env.check(task.row)
    except BadRow as error:
        raise UserError(f"the env cannot score your input with sample.truth={truth}: {error}") from None
    is_compared = settings.prompt and env.is_checked_by_reset
    if is_compared and text_of(messages) not in text_of(as_observation(env.reset(task)[1])):
        notify("This env writes its own prompt, so sample.prompt is not what it asks. In GeoSpot, set env.prompt=row.")
    return task


def _load(reference: str) -> Any:
    try:
        return load_image(reference)
    except BadRow as error:
        raise UserError(f"sample.image: {error}") from None
