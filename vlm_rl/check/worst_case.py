"""Measures the longest episodes that a config allows."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL import Image

from vlm_rl.envs.base import BaseEnv, as_observation
from vlm_rl.envs.history import RepeatedHistory
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.envs.stepping import FailedReset, reset_env
from vlm_rl.errors import BadRow
from vlm_rl.job.build import rows_that_fill_a_rank
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.settings import Settings, VideoSettings
from vlm_rl.types import (
    Message,
    Observation,
    PromptFrames,
    PromptImage,
    Reply,
    Stage,
    Task,
    Transition,
    new_messages,
    text_of,
    visuals_in,
)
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
            script, is_guess = self.demonstrate(task)[:-1], False  # the last reply would only be scored
        except BadRow:
            script, is_guess = [""] * (type(self._env).step is not BaseEnv.step), True
        with for_episode(self._env) as env:
            (state, opening), later, repeats = env.reset(task), list[Observation](), RepeatedHistory()
            for text in script:
                state, observation, _, done, _ = env.step(state, Reply(text))
                if done:
                    break
                repeats.refuse(text, [*later[-2:], as_observation(observation)])
                later.append(new_messages(as_observation(observation)))  # as if an agent kept all of its history
        opening = tuple(as_observation(opening))
        if is_guess and later and not task.row.images and not visuals_in(later[0]):
            # A game shows no new frame after an empty reply, which is no action. It would after a real one.
            later = [(Message("user", (*visuals_in(opening), text_of(later[0]))),)]
        return later, opening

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
    decoded_bytes: int = 0  # of a group's images, on the host
    rows: int = 1 << 30  # in the training and validation data
    is_assumed: bool = False
    # When an image leaves the window of `sampling.keep_images`, what followed it is computed again in a new context.
    left_images: int = 0  # of `observation_images`: those that the longest context no longer holds
    repeated: int = 0
    repeated_images: int = 0  # of `repeated`
    earlier_contexts: int = 0  # the lengths of all contexts before the last, with their prompts

    @property
    def branch(self) -> int:
        """What follows the prompt in the longest context."""
        return self.replies + self.observations - self.left_images

    @property
    def branch_images(self) -> int:
        return self.observation_images - self.left_images

    def describe(self) -> str:
        later = f" and {self.observations:,} of observations, in {self.turns} turns" if self.turns > 1 else ""
        later += f", with at most {self.prompt + self.branch:,} in one context" if self.left_images else ""
        prompt = f"{self.prompt:,} prompt tokens ({self.prompt_images:,} for images)"
        return f"{prompt}, {self.replies:,} reply tokens{later}" + (", which is assumed" if self.is_assumed else "")


class _Shown(NamedTuple):
    """An image or a video of an observation."""

    place: int  # how many tokens of replies and observations came before that observation
    tokens: int


def longest_episode(
    settings: Settings, family: ModelFamily, envs: Mapping[str, BaseEnv], tasks: Iterable[Task], rows: int = 0
) -> EpisodeSize:
    """Measure the longest of `tasks` in any curriculum stage. If there are no tasks, assume a typical size."""
    stages = [Stage(index, stage.name, stage.params) for index, stage in enumerate(settings.curriculum.stages)]
    staged = [replace(task, stage=stage) for task in tasks for stage in stages or [task.stage]]
    sizes = [_measured(settings, family, envs[task.env], task) for task in staged] or [_assumed(settings, family)]
    longest = max(sizes, key=lambda size: size.prompt + size.replies + size.observations + size.repeated)
    return replace(longest, rows=rows or longest.rows)


def _measured(settings: Settings, family: ModelFamily, env: BaseEnv, task: Task) -> EpisodeSize:
    later, opening = reset_env(LongestEpisodes(env), task)
    if isinstance(later, FailedReset):
        log.warning(f"Warning: row {task.row.index} cannot be run to measure an episode: {later.reason}")
        return _assumed(settings, family)
    prompt, reply = family.render(opening), settings.sampling.max_new_tokens
    rendered = [family.render_next(family.end_of_turn_id, one) for one in later]
    room = settings.sampling.episode_limit(family.context_length) - len(prompt)
    size = EpisodeSize(len(prompt), _tokens(prompt.images), max(min(reply, room), 1))
    keep, window = family.image_window(settings.sampling.keep_images), deque[_Shown]()
    branches: list[int] = []  # the longest context need not be the last, if images differ in size
    for turn in range(settings.sampling.max_turns - 1 if later else 0):
        observation = rendered[index := min(turn, len(rendered) - 1)]
        count, images = len(visuals_in(later[index])), _tokens(observation.images)
        window += [_Shown(size.replies + size.observations, images // count) for _ in range(count)]
        leaving = [window.popleft() for _ in range(0 if keep is None else len(window) - keep)]
        grown = _without(leaving, size)
        if (left := room - grown.branch - len(observation)) < 1:
            break
        size = replace(
            grown,
            replies=size.replies + min(reply, left),
            observations=size.observations + len(observation),
            observation_images=size.observation_images + images,
            turns=size.turns + 1,
        )
        branches.append(size.branch)
    longest = max(branches, default=size.branch)
    size = replace(size, left_images=size.left_images - (longest - size.branch))
    shown = [rendered[min(turn, len(rendered) - 1)] for turn in range(size.turns - 1)] * settings.algorithm.group_size
    return _with_images(size, [image for one in (prompt, *shown) for image in one.images])


def _without(leaving: Sequence[_Shown], size: EpisodeSize) -> EpisodeSize:
    """The episode so far, once these images have left its context."""
    left = size.left_images + sum(image.tokens for image in leaving)
    if not leaving or not (since := size.replies + size.observations - leaving[0].place):
        return replace(size, left_images=left)
    staying = max(size.observation_images - left, 0)
    return replace(
        size,
        left_images=left,
        repeated=size.repeated + since - size.branch_images + staying,
        repeated_images=size.repeated_images + staying,
        earlier_contexts=size.earlier_contexts + size.prompt + size.branch,
    )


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
    """The rows of one rank's evaluation batch."""
    rows = rows_that_fill_a_rank(settings, ranks, on_gpu)
    return rows if settings.eval.num_episodes < 0 else min(rows, math.ceil(settings.eval.num_episodes / ranks))


def _tokens(images: Sequence[PromptImage]) -> int:
    return sum(image.num_tokens for image in images)


def _with_images(size: EpisodeSize, images: Sequence[PromptImage]) -> EpisodeSize:
    frames = [frame for one in images for frame in (one.image, *(one.others if isinstance(one, PromptFrames) else ()))]
    return replace(
        size,
        largest_image=max((image.num_tokens for image in images), default=0),
        decoded_bytes=sum(4 * frame.width * frame.height for frame in frames),  # Pillow pads RGB to four bytes
    )
