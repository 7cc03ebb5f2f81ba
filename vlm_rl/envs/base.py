"""The env seam. As it stands it is a single-turn env: show the row's prompt, and score the reply."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from PIL import Image

from vlm_rl.envs.judge import Judge
from vlm_rl.envs.rewards import GroundTruths, Rewards, RewardsConfig
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import (
    Group,
    Message,
    Metrics,
    Observation,
    Reply,
    Row,
    Task,
    Transition,
    Video,
    WholeContext,
    text_of,
    with_messages,
)

_NO_REWARD = "the env has no reward: give a part a weight, or add +env.rewards.NAME._target_=file.py:function"


class BaseEnv:
    """The episodes of a group fork from one `reset`, so `step` must not change the state it is given."""

    rewards = Rewards({})  # for subclasses that do not call this constructor
    call_timeout: float | None = 600.0  # seconds for a call about one row; the config key of that name sets it
    ends_at_turn_limit = False  # true if reaching sampling.max_turns is a normal end, and not a failure to answer
    is_per_episode = False  # true of an `EpisodeEnv`'s stand-in, which is run only through `for_episode`
    is_checked_by_reset = True  # false if the row check must not reset it, since that would begin an episode
    shows_row = True  # false if the model need not see the row, which then needs no prompt

    def __init__(self, rewards: RewardsConfig | None = None) -> None:
        self.rewards = Rewards(rewards or {})
        if type(self).step is BaseEnv.step and not self.rewards.has_weight:
            raise UserError(_NO_REWARD)

    def reset(self, task: Task) -> tuple[Any, Observation]:
        return task, task.row.messages

    def step(self, state: Any, reply: Reply) -> Transition:
        if not self.rewards.has_weight:
            raise UserError(_NO_REWARD)
        reward, info = self.rewards(reply, state)
        return Transition(state, (), reward, True, info)

    @cached_property
    def concurrency(self) -> int:
        """How many `step` calls may run at once, in threads. A subclass may set it."""
        return self.rewards.concurrency

    @cached_property
    def costly(self) -> bool:
        """Whether each `step` is paid for, as with a judge, so that controls spare it. A subclass may set it."""
        return self.rewards.costly or any(isinstance(value, Judge) for value in vars(self).values())

    def known_answers(self) -> Iterable[str]:
        """Replies that the model must be able to give in full, such as the names of the classes."""
        return ()

    def prepare(self, ground_truths: GroundTruths, evaluation: bool) -> None:
        """Called before any episode: once for `data.train`, and once, with `evaluation` set, for `data.val`.

        `ground_truths()` iterates over that set's labels in row order. Only rewards that need a corpus call it.
        """
        self.rewards.prepare(ground_truths, evaluation)

    def check(self, row: Row) -> None:
        """Raise `BadRow`, with the fix, if the row's labels cannot be scored. The caller adds the row's number."""

    def demonstrate(self, task: Task) -> Sequence[str]:
        """The replies of an ideal episode, one per turn, for `algorithm=sft`."""
        return [label_as_reply(task.row)]

    def summarize(self, groups: Sequence[Group]) -> Metrics:
        """Evaluation metrics that are not plain means of `info`, such as consistency."""
        return {}


def label_as_reply(row: Row) -> str:
    if not isinstance(row.ground_truth, str):
        raise BadRow("there is no reply to imitate: make reward_model.ground_truth text")
    return row.ground_truth


def as_observation(value: Any) -> Observation:
    """What an env returned, as messages. Loose text and images are what the user says."""
    if isinstance(value, WholeContext):
        return value
    messages: list[Message] = []
    for is_message, run in groupby(_as_list(value), key=_is_message):
        items = list(run)
        messages += map(_as_message, items if is_message else [{"role": "user", "content": items}])
    return tuple(messages)


def with_instruction(messages: Observation, instruction: str) -> Observation:
    """`messages` with `instruction` on a new line at the end of the last user message, unless it is there already."""
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=len(messages) - 1)
    content = messages[last].content
    if not instruction or any(isinstance(part, str) and instruction in part for part in content):
        return messages
    return (*messages[:last], Message(messages[last].role, (*content, f"\n{instruction}")), *messages[last + 1 :])


def with_system_prompt(messages: Observation, text: str) -> Observation:
    """An env that writes its own prompt gets `data.system_prompt` too."""
    has_it = not text or any(message.role == "system" and text in text_of((message,)) for message in messages)
    return messages if has_it else with_messages(messages, (Message("system", (text,)), *messages))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_message(item: Any) -> bool:
    return isinstance(item, Message) or (isinstance(item, Mapping) and "role" in item)


def _as_message(item: Message | Mapping[str, Any]) -> Message:
    role, content = (item.role, item.content) if isinstance(item, Message) else (item["role"], item.get("content"))
    return Message(role, tuple(_as_part(part) for part in _as_list(content)))


def _as_part(part: Any) -> str | Image.Image | Video:
    is_typed = isinstance(part, Mapping)  # as in transformers' chats: {"type": "text", "text": ...}
    value = part.get("text", part.get("image", part.get("video"))) if is_typed else part
    if isinstance(value, str) and (not is_typed or "text" in part):
        return value
    if isinstance(value, Video):
        return value
    if not isinstance(value, Image.Image):
        raise UserError(
            f"an env's observation holds {part!r:.100}: return text, PIL images, videos or messages of them"
        )
    # A fault found here costs the episode. Found later, in the model's processor, it would end the run.
    value.load()
    if 0 in value.size:
        raise ValueError(f"the observation holds an empty image, of {value.width} x {value.height} pixels")
    if value.mode == "RGB":
        return value
    # Dropping the alpha channel would turn a transparent background black.
    return Image.alpha_composite(Image.new("RGBA", value.size, "white"), value.convert("RGBA")).convert("RGB")
