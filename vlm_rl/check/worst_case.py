"""Measures the longest episodes that a config allows."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from vlm_rl.envs.base import BaseEnv, as_observation
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.envs.stepping import FailedReset, reset_env
from vlm_rl.errors import BadRow
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.settings import Settings, VideoSettings
from vlm_rl.types import Observation, PromptFrames, PromptImage, Reply, Stage, Task, Transition, news_in
from vlm_rl.utils.seeds import derive_seed

log = logging.getLogger(__name__)

_ASSUMED_TEXT_TOKENS = 128
_ASSUMED_IMAGE_SIZE = (4000, 3000)  # a phone's photo, which the processor scales down to its limit


class LongestEpisodes(BaseEnv):
    """Repeats the observations of `env`'s demonstration. The last one is repeated up to the turn limit."""

    def __init__(self, env: BaseEnv) -> None:
        self._env, self.call_timeout = env, env.call_timeout

    def reset(self, task: Task) -> tuple[list[Observation], Observation]:
        """The state is the list of observations that are still to come."""
        try:
            script = self.demonstrate(task)[:-1]  # the last reply would only be scored
        except BadRow:
            script = [""] * (type(self._env).step is not BaseEnv.step)
        with for_episode(self._env) as env:
            (state, opening), later = env.reset(task), []
            for text in script:
                state, observation, _, done, _ = env.step(state, Reply(text))
                if done:
                    break
                later.append(news_in(observation))  # as if an agent kept all of its history
        return later, tuple(as_observation(opening))

    def demonstrate(self, task: Task) -> Sequence[str]:
        return self._env.demonstrate(task)

    def step(self, state: list[Observation], reply: Reply) -> Transition:
        reward = derive_seed(0, *reply.token_ids) % 1000 / 1000  # never tied, so no group is skipped
        return Transition(state[1:] or state, state[0] if state else (), reward, not state, {})


@dataclass(frozen=True, slots=True)
class EpisodeSize:
    """Sizes in tokens. An episode is its group's prompt, followed by its own replies and observations."""

    prompt: int
    prompt_images: int  # of `prompt`
    replies: int
    observations: int = 0
    observation_images: int = 0  # of `observations`
    turns: int = 1
    largest_image: int = 0
    decoded_bytes: int = 0  # of a row's images, on the host
    rows: int = 1 << 30  # in the training and validation data
    is_assumed: bool = False

    @property
    def branch(self) -> int:
        return self.replies + self.observations

    def describe(self) -> str:
        later = f" and {self.observations:,} of observations, in {self.turns} turns" if self.turns > 1 else ""
        prompt = f"{self.prompt:,} prompt tokens ({self.prompt_images:,} for images)"
        return f"{prompt}, {self.replies:,} reply tokens{later}" + (", which is assumed" if self.is_assumed else "")


def longest_episode(
    settings: Settings, family: ModelFamily, envs: Mapping[str, BaseEnv], tasks: Iterable[Task], rows: int = 0
) -> EpisodeSize:
    """Measure the longest of `tasks` in any curriculum stage. If there are no tasks, assume a typical size."""
    stages = [Stage(index, stage.name, stage.params) for index, stage in enumerate(settings.curriculum.stages)]
    staged = [replace(task, stage=stage) for task in tasks for stage in stages or [task.stage]]
    sizes = [_measured(settings, family, envs[task.env], task) for task in staged] or [_assumed(settings, family)]
    longest = max(sizes, key=lambda size: size.prompt + size.branch)
    return replace(longest, rows=rows or longest.rows)


def _measured(settings: Settings, family: ModelFamily, env: BaseEnv, task: Task) -> EpisodeSize:
    later, opening = reset_env(LongestEpisodes(env), task)
    if isinstance(later, FailedReset):
        log.warning(f"Warning: row {task.row.index} cannot be run to measure an episode: {later.reason}")
        return _assumed(settings, family)
    prompt, reply = family.render(opening), settings.sampling.max_new_tokens
    rendered = [family.render_next(family.end_of_turn_id, as_observation(one)) for one in later]
    room = settings.sampling.episode_limit(family.context_length) - len(prompt)
    size = EpisodeSize(len(prompt), _tokens(prompt.images), max(min(reply, room), 1))
    for turn in range(settings.sampling.max_turns - 1 if later else 0):
        observation = rendered[min(turn, len(rendered) - 1)]
        if (left := room - size.branch - len(observation)) < 1:
            break
        size = replace(
            size,
            replies=size.replies + min(reply, left),
            observations=size.observations + len(observation),
            observation_images=size.observation_images + _tokens(observation.images),
            turns=size.turns + 1,
        )
    return _with_images(size, [image for one in (prompt, *rendered) for image in one.images])


def _assumed(settings: Settings, family: ModelFamily) -> EpisodeSize:
    """Assume one turn with one large image, or with a video that fills the prompt."""
    image = family.lay_out(Image.new("RGB", _ASSUMED_IMAGE_SIZE))
    room = settings.sampling.episode_limit(family.context_length)
    longest = min(settings.data.max_prompt_tokens, room - 1)
    prompt = (
        min(image.num_tokens + _ASSUMED_TEXT_TOKENS, longest) if settings.model.video == VideoSettings() else longest
    )
    replies = min(settings.sampling.max_new_tokens, room - prompt)
    return _with_images(EpisodeSize(prompt, max(prompt - _ASSUMED_TEXT_TOKENS, 0), replies, is_assumed=True), [image])


def evaluation_rows(settings: Settings, ranks: int, on_gpu: bool) -> int:
    """The rows of one rank's evaluation batch. On a GPU it has as many replies as a training step."""
    rows: float = settings.trainer.groups_per_batch
    rows = rows * settings.algorithm.group_size / settings.eval.samples_per_row if on_gpu else rows
    return math.ceil((rows if settings.eval.num_episodes < 0 else min(rows, settings.eval.num_episodes)) / ranks)


def _tokens(images: Sequence[PromptImage]) -> int:
    return sum(image.num_tokens for image in images)


def _with_images(size: EpisodeSize, images: Sequence[PromptImage]) -> EpisodeSize:
    frames = [frame for one in images for frame in (one.image, *(one.others if isinstance(one, PromptFrames) else ()))]
    return replace(
        size,
        largest_image=max((image.num_tokens for image in images), default=0),
        decoded_bytes=sum(4 * frame.width * frame.height for frame in frames),  # Pillow pads RGB to four bytes
    )
