import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL.Image import Image

from vlm_rl.envs.base import as_observation
from vlm_rl.envs.options import require_number
from vlm_rl.envs.rewards import RewardsConfig
from vlm_rl.envs.tools.calls import call_texts, read_call
from vlm_rl.envs.tools.tool import Tool
from vlm_rl.envs.vqa import VqaEnv
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import TOOL_RESULT, TOOLS, Message, Observation, Reply, Row, Task, Transition, Video
from vlm_rl.utils.background import within
from vlm_rl.utils.secrets import without_known_secrets
from vlm_rl.utils.targets import load_target

CALLS_A_TURN = 8


@dataclass(frozen=True, slots=True)
class ToolsState:
    task: Task
    calls: int = 0
    errors: int = 0


class ToolsEnv(VqaEnv):
    """A reply that calls no tool is the answer."""

    def __init__(
        self,
        rewards: RewardsConfig,
        tools: Mapping[str, str | None],
        instruction: str = "",
        concurrency: int = 64,
        tool_timeout: float = 60.0,
        max_result_characters: int = 4000,
    ) -> None:
        super().__init__(rewards, instruction)
        require_number("env.concurrency", concurrency, at_least=1, whole=True)
        require_number("env.tool_timeout", tool_timeout, at_least=0.001)
        require_number("env.max_result_characters", max_result_characters, at_least=1, whole=True)
        if not isinstance(tools, Mapping) or not any(tools.values()):
            raise UserError("env=tools has no tool: add +env.tools.NAME=FILE.py:FUNCTION, or +env.tools.zoom=zoom")
        self.tools = {name: _tool(name, target) for name, target in tools.items() if target is not None}
        self.concurrency, self.tool_timeout, self.max_characters = concurrency, tool_timeout, max_result_characters

    def reset(self, task: Task) -> tuple[Any, Observation]:
        schemas = Message(TOOLS, tuple(tool.schema for tool in self.tools.values()))
        return ToolsState(task), (*(messages := super().reset(task)[1])[:-1], schemas, messages[-1])

    def step(self, state: ToolsState, reply: Reply) -> Transition:
        texts = call_texts(reply.text)
        # A reply that was cut off ends its episode, so nothing is run for it.
        results = [self._result(place, text, state.task) for place, text in enumerate(texts) if not reply.truncated]
        state = ToolsState(state.task, state.calls + len(results), state.errors + sum(not ok for _, ok in results))
        counts = {"tool_calls": state.calls, "tool_errors": state.errors}
        if texts:  # an episode that ends here counts as wrong
            unanswered = {"accuracy": 0.0} if "accuracy" in self.rewards else {}
            return Transition(state, tuple(message for message, _ in results), 0.0, False, counts | unanswered)
        with self.rewards.turns:
            reward, info = self.rewards(reply, state.task)
        return Transition(state, (), reward, True, info | counts)

    def check(self, row: Row) -> None:
        if "accuracy" in self.rewards:
            super().check(row)

    def demonstrate(self, task: Task) -> Sequence[str]:
        if not (replies := task.row.extra_info.get("replies")):
            return super().demonstrate(task)
        try:
            replies = json.loads(replies) if isinstance(replies, str) else replies
        except ValueError:
            replies = None
        if not isinstance(replies, list | tuple) or not all(isinstance(text, str) for text in replies):
            raise BadRow("extra_info.replies is no list of texts: give each turn's reply, the answer last")
        return replies

    def _result(self, place: int, text: str, task: Task) -> tuple[Message, bool]:
        """And whether the call worked."""
        try:
            if place >= CALLS_A_TURN:
                raise ValueError(f"at most {CALLS_A_TURN} calls are run in one turn")
            name, arguments = read_call(text)
            if name not in self.tools:
                raise ValueError(f"there is no tool {name!r:.60}: choose from {', '.join(self.tools)}")
            call = partial(self.tools[name], self.tools[name].checked(arguments), task)
        except ValueError as error:
            return self._message(f"Error: {error}"), False
        try:
            return self._message(within(self.tool_timeout, call)), True
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            return self._message(f"Error: {name} failed with {type(error).__name__}: {error}"), False

    def _message(self, result: Any) -> Message:
        has_images = isinstance(result, list | tuple) and any(isinstance(one, Image | Video) for one in result)
        [message] = as_observation([self._part(one) for one in (result if has_images else [result])])
        return Message(TOOL_RESULT, message.content)

    def _part(self, value: Any) -> str | Image | Video:
        if isinstance(value, Image | Video):
            return value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)
        text = without_known_secrets(text).encode(errors="replace").decode()  # a tokenizer takes no lone surrogate
        left_out = len(text) - self.max_characters
        return f"{text[: self.max_characters]} [{left_out:,} more characters]" if left_out > 0 else text


def _tool(name: str, target: str) -> Tool:
    if not re.fullmatch(r"[\w-]+", str(name)):
        raise UserError(f"env.tools.{name}: a tool's name holds letters, digits, _ and -")
    return Tool(name, load_target("vlm_rl.envs.tools.zoom" if target == "zoom" else target, f"env.tools.{name}"))


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
