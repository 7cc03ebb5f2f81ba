import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vlm_rl.envs.extra_info import replies_of
from vlm_rl.envs.options import require_number
from vlm_rl.envs.rewards import RewardsConfig
from vlm_rl.envs.tools.calls import call_texts, read_call
from vlm_rl.envs.tools.faults import is_outage, is_tools_fault
from vlm_rl.envs.tools.results import ResultWriter, Unshowable
from vlm_rl.envs.tools.tool import Tool
from vlm_rl.envs.vqa import VqaEnv
from vlm_rl.errors import UserError
from vlm_rl.types import OUTAGE, TOOL_FAULTS, TOOL_SUCCESSES, TOOLS, Message, Observation, Reply, Row, Task, Transition
from vlm_rl.utils.targets import describe_error, load_target
from vlm_rl.utils.user_calls import Call

CALLS_A_TURN = 8


@dataclass(slots=True)
class ToolsState:
    """Each turn changes a copy of its own."""

    task: Task
    calls: int = 0
    errors: int = 0
    by_tool: Counter[str] = field(default_factory=Counter)
    outages: dict[str, str] = field(default_factory=dict)  # of the tools that have not answered since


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
        max_result_images: int = 16,
    ) -> None:
        super().__init__(rewards, instruction)
        require_number("env.concurrency", concurrency, at_least=1, whole=True)
        require_number("env.tool_timeout", tool_timeout, at_least=0.001)
        require_number("env.max_result_characters", max_result_characters, at_least=1, whole=True)
        require_number("env.max_result_images", max_result_images, at_least=1, whole=True)
        if not isinstance(tools, Mapping) or not any(tools.values()):
            raise UserError("env=tools has no tool: add +env.tools.NAME=FILE.py:FUNCTION, or +env.tools.zoom=zoom")
        self.tools = {name: _tool(name, target) for name, target in tools.items() if target is not None}
        self.concurrency, self.tool_timeout = concurrency, tool_timeout
        self._writer = ResultWriter(max_result_characters, max_result_images)

    def reset(self, task: Task) -> tuple[Any, Observation]:
        schemas = Message(TOOLS, tuple(tool.schema for tool in self.tools.values()))
        return ToolsState(task), (*(messages := super().reset(task)[1])[:-1], schemas, messages[-1])

    def step(self, state: ToolsState, reply: Reply) -> Transition:
        texts = call_texts(reply.text)
        state = ToolsState(state.task, state.calls, state.errors, state.by_tool.copy(), state.outages.copy())
        # A reply that was cut off ends its episode, so nothing is run for it.
        results = tuple(self._result(place, text, state) for place, text in enumerate(texts) if not reply.truncated)
        if texts:  # an episode that ends here counts as wrong
            unanswered = {"accuracy": 0.0} if "accuracy" in self.rewards else {}
            return Transition(state, results, 0.0, False, self._info(state) | unanswered)
        reward, info = self.rewards(reply, state.task)
        return Transition(state, (), reward, True, info | self._info(state))

    def check(self, row: Row) -> None:
        if "accuracy" in self.rewards:
            super().check(row)

    def demonstrate(self, task: Task) -> Sequence[str]:
        return replies_of(task) or super().demonstrate(task)

    def _info(self, state: ToolsState) -> dict[str, Any]:
        keys = (kind + name for name in self.tools for kind in (TOOL_SUCCESSES, TOOL_FAULTS))
        counts = {"tool_calls": state.calls, "tool_errors": state.errors} | {key: state.by_tool[key] for key in keys}
        return counts | ({OUTAGE: next(iter(state.outages.values()), None)} if state.by_tool else {})

    def _result(self, place: int, text: str, state: ToolsState) -> Message:
        """The call is counted in `state`."""
        state.calls += 1
        try:
            if place >= CALLS_A_TURN:
                raise ValueError(f"at most {CALLS_A_TURN} calls are run in one turn")
            name, arguments, is_text = read_call(text)
            if name not in self.tools:
                raise ValueError(f"there is no tool {name!r:.60}: choose from {', '.join(self.tools)}")
            call = partial(self.tools[name], self.tools[name].checked(arguments, is_text), state.task)
        except ValueError as error:
            state.errors += 1
            return self._writer.message(f"Error: {error}")
        try:
            message = self._writer.message(Call(call, self.tool_timeout).result())
        except Unshowable as error:
            fix = "return text, PIL images, or lists and dicts of those and of numbers"
            raise UserError(f"env.tools.{name} returned {error}, which the model cannot be shown: {fix}") from None
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            state.errors += 1
            if is_tools_fault(error):
                state.by_tool[TOOL_FAULTS + name] += 1
            if is_outage(error):
                state.outages[name] = f"env.tools.{name}: {describe_error(error)}"
            return self._writer.message(f"Error: {name} failed with {type(error).__name__}: {error}")
        state.by_tool[TOOL_SUCCESSES + name] += 1
        state.outages.pop(name, None)
        return message


def _tool(name: str, target: str) -> Tool:
    if not re.fullmatch(r"[\w-]+", str(name)):
        raise UserError(f"env.tools.{name}: a tool's name holds letters, digits, _ and -")
    return Tool(name, load_target("vlm_rl.envs.tools.zoom" if target == "zoom" else target, f"env.tools.{name}"))
