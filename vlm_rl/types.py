"""The vocabulary of the loop. The group is the unit from sampling to loss: nothing repeats it into rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

Metrics = dict[str, float]
DRAWING = "_drawing"  # the key of `info` whose boxes and points the report draws on the first image
UNSCORED = "_unscored"  # the key of `info` that lists the reward parts which gave the reply no score
OUTAGE = "_outage"  # the key of `info` that says what was out of reach. An episode that ends with one fails
RETURNED_ANSWER = "_returned_answer"  # the key of `info` whose text is scored in place of the last reply
# With a tool's name, keys of `info` that count its calls which returned, and those which failed through its own fault.
TOOL_SUCCESSES, TOOL_FAULTS = "tool_successes/", "tool_faults/"

# What envs see: messages and images.


@dataclass(frozen=True, slots=True)
class VideoInfo:
    """A clip's header, and how its row or the config wants it sampled. None leaves that to the model."""

    total_frames: int
    fps: float
    size: tuple[int, int]  # width and height, upright
    sample_fps: float | None = None
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    min_pixels: int | None = None  # of a frame
    max_pixels: int | None = None

    @property
    def seconds(self) -> float:
        return self.total_frames / self.fps


class FramePlan(NamedTuple):
    """Which of a clip's frames a model is shown, and the size and filter that it first resizes them with."""

    indices: tuple[int, ...]
    size: tuple[int, int]
    resample: int = 3


@dataclass(frozen=True, slots=True, eq=False)
class Video:
    """The frames of a clip that are shown, and their numbers in it."""

    frames: tuple[Image, ...]
    indices: tuple[int, ...]
    info: VideoInfo

    @classmethod
    def of(cls, frames: Sequence[Image], fps: float = 2.0) -> Video:
        """For an env that makes its own. Every frame is shown."""
        if not frames or not fps > 0:
            raise ValueError("a video needs at least one frame, and a frame rate above 0")
        return cls(tuple(frames), tuple(range(len(frames))), VideoInfo(len(frames), fps, frames[0].size))


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: tuple[str | Image | Video, ...]
    token_ids: tuple[int, ...] = field(default=(), repr=False)  # in a `WholeContext`: of the reply that this repeats


Observation = tuple[Message, ...]


class WholeContext(tuple[Message, ...]):
    """An observation that is all of its turn's context, as an agent's request is. It replaces the history."""

    max_tokens: int | None  # of the reply, within `sampling.max_new_tokens`
    stop: tuple[str, ...]  # beside `sampling.stop`
    sampling: Mapping[str, Any]  # what else was asked for. The run's settings hold

    def __new__(
        cls,
        messages: Iterable[Message],
        max_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        sampling: Mapping[str, Any] | None = None,
    ) -> WholeContext:
        self = super().__new__(cls, messages)
        self.max_tokens, self.stop, self.sampling = max_tokens, stop, sampling or {}
        return self


def with_messages(old: Observation, messages: Iterable[Message]) -> Observation:
    """An observation of the same kind as `old`."""
    if isinstance(old, WholeContext):
        return WholeContext(messages, old.max_tokens, old.stop, old.sampling)
    return tuple(messages)


def new_messages(messages: Observation) -> Observation:
    """Of a whole context, what follows the instructions and the last reply. Any other observation is all new."""
    if not isinstance(messages, WholeContext):
        return messages
    old = (place for place, one in enumerate(messages, 1) if one.role in ("system", TOOLS, "assistant", TOOL_CALLS))
    return messages[max(old, default=0) :]


# Roles that each model's chat template writes in its own way.
TOOLS = "tools"  # in an opening: each part is one tool's JSON schema
TOOL_CALLS = "tool_calls"  # after an assistant's message: each part is the JSON of a call that it makes
TOOL_RESULT = "tool_result"


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a data set, its images decoded and put in place of their `<image>` markers."""

    index: int
    messages: Observation
    ground_truth: Any = None
    data_source: str = ""
    extra_info: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # as stored; images as None
    system_prompt: str = ""  # the config's, which opens `messages`, and any env's own prompt too

    @property
    def images(self) -> tuple[Image, ...]:
        """With the frames of any video."""
        return images_in(self.messages)

    @property
    def videos(self) -> tuple[Video, ...]:
        return tuple(part for part in visuals_in(self.messages) if isinstance(part, Video))


def visuals_in(messages: Observation) -> tuple[Image | Video, ...]:
    return tuple(part for message in messages for part in message.content if not isinstance(part, str))


def images_in(messages: Observation) -> tuple[Image, ...]:
    """With the frames of any video."""
    return tuple(one for part in visuals_in(messages) for one in (part.frames if isinstance(part, Video) else [part]))


def replace_images(messages: Observation, images: Iterable[Image]) -> Observation:
    """`images` stand for those of `images_in`."""
    supply = iter(images)

    def replaced(part: str | Image | Video) -> str | Image | Video:
        if isinstance(part, Video):
            return replace(part, frames=tuple(next(supply) for _ in part.frames))
        return part if isinstance(part, str) else next(supply)

    return with_messages(messages, (replace(one, content=tuple(map(replaced, one.content))) for one in messages))


def text_of(messages: Observation) -> str:
    """For logs: a line for each message, with `<image>` and `<video>` where those are."""

    def shown(part: str | Image | Video) -> str:
        return part if isinstance(part, str) else "<video>" if isinstance(part, Video) else "<image>"

    return "\n".join("".join(map(shown, message.content)) for message in messages)


@dataclass(frozen=True, slots=True)
class Stage:
    """Where the curriculum stands. `params` is for the env to read; empty means the full task."""

    index: int = 0
    name: str = "full"
    params: Mapping[str, Any] = field(default_factory=dict)


class CheckedReset:
    """What a row's check got from the env's `reset`, kept so that the rollout need not reset and tokenise again.

    It is used once, since `step` may change the state. A changed, copied or pickled task does not carry it.
    """

    def __init__(self) -> None:
        self.result: tuple[Any, Observation, Prompt] | None = None  # the state, the messages and their tokens

    def take(self) -> tuple[Any, Observation, Prompt] | None:
        result, self.result = self.result, None
        return result

    def __reduce__(self) -> tuple[type[CheckedReset], tuple[()]]:
        return CheckedReset, ()


@dataclass(frozen=True, slots=True)
class Task:
    row: Row
    env: str
    stage: Stage = Stage()
    seed: int = 0
    evaluation: bool = False  # training-only reward terms are left out
    progress: tuple[int, int] = field(default=(0, 0), compare=False)  # in training: steps finished, and in all
    in_group: bool = field(default=False, compare=False)  # rewards that take a whole group wait until it has ended
    images_from: Task | None = field(default=None, compare=False)  # in a control, that task's images are shown
    checked: CheckedReset = field(default_factory=CheckedReset, init=False, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    token_ids: tuple[int, ...] = ()
    truncated: bool = False
    # The width and height at which the model saw each of the episode's images so far.
    image_sizes: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    context_tokens: int = field(default=0, compare=False, kw_only=True)
    # It ended at the `max_tokens` of a `WholeContext`, which is not a truncation.
    at_own_limit: bool = field(default=False, kw_only=True)


class Transition(NamedTuple):
    """What `BaseEnv.step` returns."""

    state: Any
    observation: Observation  # the messages that follow the reply; empty when done
    reward: float | None  # None: the reward failed, so the episode is counted and left out
    done: bool
    info: Mapping[str, Any]  # JSON values, logged with the episode; numbers are also averaged into the metrics


def answer_in(info: Mapping[str, Any], reply: Reply) -> Reply:
    return replace(reply, text=info[RETURNED_ANSWER]) if RETURNED_ANSWER in info else reply


# What models see: tokens and images.


@dataclass(frozen=True, slots=True)
class PromptImage:
    image: Image = field(compare=False, repr=False)
    grid: tuple[int, int]  # rows and columns, in the family's own unit
    num_tokens: int
    digest: str = ""  # of its RGB pixels and size
    transient: bool = field(default=False, compare=False)  # never seen again, so its features stay off the disk


@dataclass(frozen=True, slots=True)
class PromptFrames(PromptImage):
    """The frames of a video that make one block of tokens: `image`, and any that are patched together with it."""

    others: tuple[Image, ...] = field(default=(), compare=False, repr=False)
    time: int = 0  # its position on the time axis, from the clip's start


FRAME_PREFIX = "frame-"  # opens their digests


class PromptSize(NamedTuple):
    tokens: int = 0
    images: int = 0


@dataclass(frozen=True, slots=True)
class Prompt:
    """A run of tokens and, in order, the images that fill its placeholders."""

    token_ids: tuple[int, ...] = ()
    images: tuple[PromptImage, ...] = ()

    def __len__(self) -> int:
        return len(self.token_ids)

    def __add__(self, other: Prompt) -> Prompt:
        return Prompt(self.token_ids + other.token_ids, self.images + other.images)

    @property
    def size(self) -> PromptSize:
        return PromptSize(len(self.token_ids), len(self.images))

    def without_last(self, size: PromptSize) -> Prompt:
        return Prompt(self.token_ids[: len(self) - size.tokens], self.images[: len(self.images) - size.images])

    def starts_with(self, other: Prompt) -> bool:
        return self.token_ids[: len(other)] == other.token_ids and self.images[: len(other.images)] == other.images

    def after(self, prefix: Prompt) -> Prompt:
        return Prompt(self.token_ids[len(prefix) :], self.images[len(prefix.images) :])


@dataclass(frozen=True, slots=True)
class Turn:
    """Its context is the last turn's context and reply, or the group's prompt, less `dropped`, plus `observation`."""

    observation: Prompt  # what came since the last reply; in the first turn, what the group does not share
    reply: Reply
    logprobs: tuple[float, ...]  # the engine's, after temperature and before top-k and top-p; empty if scripted
    reward: float | None
    info: Mapping[str, Any] = field(default_factory=dict)
    observation_text: str = ""
    messages: Observation = field(default=(), compare=False, repr=False)  # that `observation` was rendered from
    dropped: PromptSize = field(default_factory=PromptSize)  # from the end of the history


class Transcript(NamedTuple):
    """A context and the turns that were appended to it. An earlier reply in that context is only input here."""

    tokens: Prompt
    sampled: list[int]  # the indexes of the tokens that carry loss


# done: the env ended it. length: a reply hit sampling.max_new_tokens. context: no room for the next observation.
# turns: sampling.max_turns was reached. error: the env or a reward failed.
StopReason = Literal["done", "length", "context", "turns", "error"]
TRUNCATIONS = ("length", "context", "turns")


@dataclass(slots=True)
class Episode:
    turns: list[Turn] = field(default_factory=list)
    stop_reason: StopReason = "done"
    policy_version: int = 0  # when it began; later tokens may be from newer weights
    played_out: bool = False  # it reached sampling.max_turns in an env for which that is a normal end

    @property
    def reward(self) -> float | None:
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) if len(rewards) == len(self.turns) else None

    @property
    def failed(self) -> bool:
        """Then it is left out of the update and of every mean."""
        return self.stop_reason == "error" or (reward := self.reward) is None or not math.isfinite(reward)

    @property
    def info(self) -> dict[str, Any]:
        return {key: value for turn in self.turns for key, value in turn.info.items()}

    @property
    def answer(self) -> Reply:
        """The last reply, unless the env gave an answer in its place."""
        return answer_in(self.turns[-1].info, self.turns[-1].reply)

    def reward_part(self, name: str) -> float:
        """Before its weight, summed over turns."""
        return sum(turn.info.get(f"reward/{name}", 0.0) for turn in self.turns)

    def is_scored_by(self, name: str) -> bool:
        """False if that reward part gave the last reply no score."""
        return not self.turns or name not in self.turns[-1].info.get(UNSCORED, ())

    @property
    def truncated(self) -> bool:
        return self.stop_reason in TRUNCATIONS

    @property
    def ended_early(self) -> bool:
        return self.truncated and not self.played_out

    @property
    def reply_token_ids(self) -> list[int]:
        """The sampled tokens of all turns: the only ones that carry loss."""
        return [token for turn in self.turns for token in turn.reply.token_ids]

    @property
    def logprobs(self) -> list[float]:
        return [logprob for turn in self.turns for logprob in turn.logprobs]

    @property
    def branch_length(self) -> int:
        """The tokens that it adds to the group's prompt, in all its contexts together."""
        return sum(len(turn.observation) + len(turn.reply.token_ids) for turn in self.turns)

    def context_images(self, prompt: Prompt) -> list[int]:
        """The number of images in each turn's context, after the group's `prompt`."""
        added = (len(turn.observation.images) - turn.dropped.images for turn in self.turns)
        return list(accumulate(added, initial=len(prompt.images)))[1:]

    def transcripts(self, prompt: Prompt) -> Iterator[Transcript]:
        """One for each run of turns that only append, after the group's `prompt`."""
        token_ids, images, sampled = list(prompt.token_ids), list(prompt.images), list[int]()
        for turn in self.turns:
            if turn.dropped.tokens and sampled:
                yield Transcript(Prompt(tuple(token_ids), tuple(images)), sampled)
                sampled = []
            token_ids[len(token_ids) - turn.dropped.tokens :] = turn.observation.token_ids
            images[len(images) - turn.dropped.images :] = turn.observation.images
            sampled += range(len(token_ids), len(token_ids) + len(turn.reply.token_ids))
            token_ids += turn.reply.token_ids
        yield Transcript(Prompt(tuple(token_ids), tuple(images)), sampled)


@dataclass(slots=True, eq=False)
class Group:
    task: Task
    prompt: Prompt
    episodes: list[Episode]
    prompt_text: str = ""
    messages: Observation = field(default=(), repr=False)  # that `prompt` was rendered from
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # of the env's reward parts
    keep_images: int | None = None  # the window that its contexts were built with. None: they keep every image


# What crosses ranks: a few numbers for each episode.


class EpisodeSummary(NamedTuple):
    reward: float | None
    failed: bool
    truncated: bool
    stop_reason: StopReason
    scripted: bool
    tokens: int
    turns: int
    info: Mapping[str, Any]  # its numbers, and the start of any `error`
    answer: str  # its start


class GroupSummary(NamedTuple):
    task: Task  # with no messages, and a digest for a ground truth
    episodes: list[EpisodeSummary]
    image_digests: tuple[str, ...]
    informative: bool = True  # its rewards differ


TurnAdvantages = Sequence[float | None]  # of one episode: each turn's mean, or None if the turn did not train


class Rollouts(list[Group]):
    """This rank's groups of one step, and the summaries of every rank's."""

    def __init__(
        self,
        by_slot: Mapping[int, Group],
        summaries: Sequence[GroupSummary],
        chosen: Sequence[int] | None = None,
        advantages: Mapping[int, Sequence[TurnAdvantages]] | None = None,
    ) -> None:
        super().__init__(by_slot.values())
        self.by_slot, self.summaries = by_slot, summaries
        self.chosen = range(len(summaries)) if chosen is None else chosen  # the slots to train on, in order
        self.advantages = advantages or {}  # by slot and episode, for the logs

    def with_advantages(self, of: Callable[[Group], Sequence[TurnAdvantages]]) -> Rollouts:
        advantages = {slot: of(group) for slot, group in self.by_slot.items()}
        return Rollouts(self.by_slot, self.summaries, self.chosen, advantages)

    def own_chosen(self) -> dict[int, Group]:
        return {slot: self.by_slot[slot] for slot in self.chosen if slot in self.by_slot}
