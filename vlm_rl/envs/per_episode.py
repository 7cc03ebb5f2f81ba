"""An `EpisodeEnv` class as the `BaseEnv` that the rest of the program knows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import cycle
from typing import Any

from PIL.Image import Image
from PIL.Image import new as new_image

from vlm_rl.envs.base import BaseEnv, as_observation
from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.envs.hosting import HostedEnv
from vlm_rl.envs.model_aware import ModelAwareEnv
from vlm_rl.envs.rewards import RewardsConfig
from vlm_rl.errors import UserError
from vlm_rl.types import (
    RETURNED_ANSWER,
    UNSCORED,
    Group,
    Metrics,
    Observation,
    Reply,
    Row,
    Task,
    Transition,
    answer_in,
    images_in,
    replace_images,
)


class PerEpisode(ModelAwareEnv):
    """Its own `reset` only looks at an opening. To run an episode, take an env from `for_episode`."""

    is_per_episode = True

    def __init__(self, kind: type[EpisodeEnv], options: Mapping[str, Any], rewards: RewardsConfig | None = None):
        super().__init__(rewards)
        if kind.step is EpisodeEnv.step and not self.rewards.has_weight:
            raise UserError(f"{kind.__name__} has no reward: define step, or add +env.rewards.NAME._target_=FILE:NAME")
        self.kind, self.options, self._loaded_targets = kind, options, dict[str, Any]()
        self.concurrency, self.call_timeout = kind.concurrency, kind.call_timeout
        self.costly, self.ends_at_turn_limit = kind.costly or self.rewards.costly, kind.ends_at_turn_limit
        self.is_checked_by_reset, self.shows_row = kind.is_checked_by_reset, kind.shows_row
        self._once(None)  # so that a wrong option is named now

    @property
    def needs_viewer(self) -> bool:
        return self.kind.needs_viewer

    def reset(self, task: Task) -> tuple[Any, Observation]:
        with closing(OpenEpisode(self)) as episode:
            return episode.reset(task)

    def step(self, state: Any, reply: Reply) -> Transition:
        raise TypeError(f"{self.kind.__name__} is an object for each episode: run it through for_episode")

    def check(self, row: Row) -> None:
        if self.kind.check is not EpisodeEnv.check:
            self._once("check", row)

    def demonstrate(self, task: Task) -> Sequence[str]:
        return self._once("demonstrate", task)

    def summarize(self, groups: Sequence[Group]) -> Metrics:
        return self.kind.summarize(groups)

    def host(self) -> HostedEnv:
        return HostedEnv(self.kind, self.options, self.call_timeout, self.viewer, self._loaded_targets)

    def _once(self, method: str | None, *arguments: Any) -> Any:
        with closing(self.host()) as hosted:
            return hosted.call(method, *arguments)


class OpenEpisode(BaseEnv):
    """Runs one episode. With `Task.images_from`, a second object runs that task, and its images are shown."""

    def __init__(self, env: PerEpisode) -> None:
        self.kind, self.rewards, self.call_timeout = env.kind, env.rewards, env.call_timeout
        self._own, self._other = env.host(), env.host()
        self._images: Sequence[Image] = ()
        self._other_runs = self._is_control = False

    def reset(self, task: Task) -> tuple[Any, Observation]:
        if task.images_from:
            self._images = images_in(as_observation(self._other.call("reset", task.images_from)))
            self._other_runs = self._is_control = True
        return task, self._shown(self._own.call("reset", task))

    def step(self, state: Task, reply: Reply) -> Transition:
        result = self._own.call("step", reply)
        if not isinstance(result, tuple | list) or len(result) != 4:
            raise UserError(
                f"{self.kind.__name__}.step returned {result!r:.100}: return observation, reward, done, info"
            )
        observation, reward, done, info = result
        if is_answer := done and isinstance(reward, str):
            if not self.rewards.has_weight:
                fix = "return a number, or add +env.rewards.NAME._target_=FILE.py:FUNCTION"
                raise UserError(f"an episode ended with the answer {reward!r:.60}, and no reward scores it: {fix}")
            reward, info = 0.0, {**(info or {}), RETURNED_ANSWER: reward}
        if done and reward is not None:
            parts, details = self.rewards(answer_in(info or {}, reply), state)
            # The env's own reward stands, even if no part gives a score.
            if self.kind.step is not EpisodeEnv.step and not is_answer:
                details.pop(UNSCORED, None)
            reward, info = None if parts is None else reward + parts, {**(info or {}), **details}
        elif self._other_runs:  # once it has ended, its last images stay
            seen, _, ended, _ = self._other.call("step", reply)
            self._images, self._other_runs = (not ended and images_in(as_observation(seen))) or self._images, not ended
        return Transition(state, self._shown(observation), reward, done, info)

    def close(self) -> None:
        self._own.close()
        self._other.close()

    def _shown(self, observation: Any) -> Observation:
        messages = as_observation(observation)
        if not self._is_control:
            return messages
        # Until the other episode has shown an image, grey ones stand in.
        grey = (new_image("RGB", image.size, "grey") for image in images_in(messages))
        return replace_images(messages, cycle(self._images) if self._images else grey)


@contextmanager
def for_episode(env: BaseEnv) -> Iterator[BaseEnv]:
    """The env that runs one episode of `env`."""
    if isinstance(env, PerEpisode):
        with closing(OpenEpisode(env)) as own:
            yield own
    else:
        yield env


def name_of(env: BaseEnv) -> str:
    return (env.kind if isinstance(env, PerEpisode | OpenEpisode) else type(env)).__name__
