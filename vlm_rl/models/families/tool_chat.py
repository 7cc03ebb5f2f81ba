"""Tools and their results in a conversation: through the chat template if it knows tools, and else as text."""

import html
import json
import re
from collections.abc import Callable, Container, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from PIL.Image import Image

from vlm_rl.types import TOOL_CALLS, TOOL_RESULT, TOOLS, Message, Observation, Video

TEXT_FORMAT = """You can call these tools:
{tools}
To call one, reply with:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back inside <tool_response></tool_response>.

"""

_FRAME_TAG = re.compile(r"</?tool_response\s*>", re.IGNORECASE)

_PROBE_TOOL = {"name": "probe_tool", "description": "?", "parameters": {"type": "object", "properties": {}}}
_TEXT = {"type": "text", "text": "probe_result"}

Schemas = list[dict[str, Any]]


class ToolChat:
    def __init__(self, apply_template: Callable[[list[dict[str, Any]], Schemas], str], tokens: Container[str]) -> None:
        """The caller keeps those tags that are among `tokens` as text, in messages with the template's `tool` role."""
        self._apply, self._tokens = apply_template, tokens

    def lowered(self, messages: Observation) -> tuple[Observation, Schemas]:
        """In the roles that templates know, and the template's `tools`."""
        if not any(message.role in (TOOLS, TOOL_CALLS, TOOL_RESULT) for message in messages):
            return messages, []
        schemas = [str(part) for message in messages if message.role == TOOLS for part in message.content]
        lowered: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message.role == TOOL_RESULT):
            own = [message for message in run if message.role != TOOLS]
            lowered += self._results(own) if are_results else self._with_calls(own)
        if self.is_native or not schemas:
            return tuple(lowered), list(map(json.loads, schemas))
        first = next((place for place, message in enumerate(lowered) if message.role == "user"), len(lowered))
        content = lowered[first].content if first < len(lowered) else ()
        lowered[first : first + 1] = [Message("user", (TEXT_FORMAT.format(tools="\n".join(schemas)), *content))]
        return tuple(lowered), []

    @cached_property
    def is_native(self) -> bool:
        """Whether the template lists tools, asks for calls in the tags that we read, and shows results."""
        text = self._probe([_TEXT])
        return all(word in text for word in ("probe_tool", "<tool_call>", "probe_result")) and repr(_TEXT) not in text

    @cached_property
    def _shows_images(self) -> bool:
        return self._probe([_TEXT, {"type": "image"}]) not in (self._probe([_TEXT]), "")

    @cached_property
    def _calls_in_tags(self) -> bool:
        return "<function=" in self._probe([_TEXT])

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        """Tool calls become the end of the message before them, in the form that the model writes."""
        merged: list[Message] = []
        for message in messages:
            if message.role == TOOL_CALLS:
                said = merged.pop()
                calls = "\n".join(f"<tool_call>\n{self._written(str(one))}\n</tool_call>" for one in message.content)
                gap = ("\n\n" if self._calls_in_tags else "\n") * any(said.content)
                message = Message(said.role, (*said.content, gap + calls))
            merged.append(message)
        return merged

    def _written(self, call: str) -> str:
        if not self._calls_in_tags:
            return call
        parsed, text = json.loads(call), ""
        for name, value in parsed["arguments"].items():
            shown = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
            text += f"<parameter={name}>\n{shown}\n</parameter>\n"
        return f"<function={parsed['name']}>\n{text}</function>"

    def _results(self, results: list[Message]) -> list[Message]:
        results = [Message(one.role, tuple(self._escaped(one))) for one in results]
        if not self.is_native:
            parts = [
                part for one in results for part in ("\n", "<tool_response>\n", *one.content, "\n</tool_response>")
            ]
            return [Message("user", tuple(parts[1:]))]
        if self._shows_images:
            return [Message("tool", one.content) for one in results]
        texts = [Message("tool", tuple(part for part in one.content if isinstance(part, str))) for one in results]
        images = tuple(part for one in results for part in one.content if not isinstance(part, str))
        return texts + [Message("user", images)] * bool(images)

    def _escaped(self, result: Message) -> Iterator[str | Image | Video]:
        """Where the frame around a result is plain text, a result that spelled its tags could close it."""

        def escape(tag: re.Match[str]) -> str:
            return tag[0] if self.is_native and tag[0] in self._tokens else html.escape(tag[0])

        if self.is_native and not self._shows_images:  # its texts will be neighbours
            result = Message(result.role, tuple(sorted(result.content, key=lambda part: not isinstance(part, str))))
        for is_text, run in groupby(result.content, lambda part: isinstance(part, str)):
            parts = list(run)
            yield from [_FRAME_TAG.sub(escape, "".join(map(str, parts)))] if is_text else parts

    def _probe(self, result: list[dict[str, str]]) -> str:
        said = [{"role": role, "content": [{"type": "text", "text": "?"}]} for role in ("user", "assistant")]
        try:
            return self._apply(
                [*said, {"role": "tool", "content": result}], [{"type": "function", "function": _PROBE_TOOL}]
            )
        except (TemplateError, TypeError, AttributeError):
            return ""
