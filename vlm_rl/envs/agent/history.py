"""A request's messages as a turn's context, in which earlier replies are recognised."""

import json
from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from vlm_rl.envs.agent.errors import ApiError
from vlm_rl.envs.agent.images import ImageReader
from vlm_rl.envs.agent.request import ChatMessage, ChatRequest, Function, TextPart
from vlm_rl.envs.agent.response import Answer
from vlm_rl.types import TOOL_CALLS, TOOL_RESULT, TOOLS, Message, WholeContext, text_of

MAX_CHARACTERS = 4_000_000  # of a request's text. Tokenising more would take long, and no model could read it
_ROLES = {"developer": "system", "tool": TOOL_RESULT}


class History:
    """What one episode's program has sent and been given."""

    def __init__(self) -> None:
        self.answers: list[Answer] = []
        self._images: dict[bytes, Image] = {}

    def context_of(self, request: ChatRequest) -> WholeContext:
        # From the end, and each answer once, since replies with one text may have different tokens.
        unused, reader, messages = self.answers[::-1], ImageReader(self._images), list[Message]()
        for sent in reversed(request.messages):
            parts = tuple(
                one.text if isinstance(one, TextPart) else reader.read(one.image_url.url) for one in sent.content
            )
            if sent.role == "assistant" and all(isinstance(part, str) for part in parts):
                messages[:0] = _said(sent, "".join(map(str, parts)), unused)
            else:
                messages[:0] = [Message(_ROLES.get(sent.role, sent.role), parts), *_calls(sent)]
        if tools := request.offered_tools:
            schemas = (json.dumps(tool.model_dump(exclude_none=True), ensure_ascii=False) for tool in tools)
            messages.insert(messages[0].role == "system", Message(TOOLS, tuple(schemas)))
        if len(text_of(tuple(messages))) > MAX_CHARACTERS:
            raise ApiError(f"the text has over {MAX_CHARACTERS:,} characters", "messages", "context_length_exceeded")
        limit = request.max_completion_tokens or request.max_tokens
        return WholeContext(messages, limit, tuple(request.stop), request.sampling)


def _said(sent: ChatMessage, text: str, unused: list[Answer]) -> list[Message]:
    """An assistant's message, with the sampled tokens of the answer that it repeats or begins with."""
    calls, text = _parsed([one.function for one in sent.tool_calls or ()]), text.strip()
    same = (one for one in unused if _parsed(one.calls) == calls and one.content.strip() == text)
    continued = (one for one in unused if not calls and (_opens(text, one.content) or _opens(text, one.reply.text)))
    if (answer := next(same, None) or next(continued, None)) is None:
        return [Message("assistant", (text,)), *_calls(sent)]
    unused[:] = [one for one in unused if one is not answer]
    return [Message("assistant", (answer.written if calls else text,), answer.reply.token_ids)]


def _opens(text: str, start: str) -> bool:
    start = start.strip()
    return bool(start) and text.startswith(start) and not text[len(start) : len(start) + 1].isalnum()


def _calls(sent: ChatMessage) -> list[Message]:
    calls = _parsed([one.function for one in sent.tool_calls or ()])
    return [Message(TOOL_CALLS, tuple(json.dumps(one, ensure_ascii=False) for one in calls))] * bool(calls)


def _parsed(calls: Sequence[Function]) -> list[dict[str, Any]]:
    """Libraries write the arguments again, with their own spacing."""
    try:
        parsed = [{"name": one.name, "arguments": dict(json.loads(one.arguments or "{}").items())} for one in calls]
        json.dumps(parsed, ensure_ascii=False).encode()  # a tokenizer takes no lone surrogate
    except (ValueError, AttributeError, RecursionError):
        raise ApiError("a tool call's arguments are not a JSON object", "messages", "invalid_value") from None
    return parsed
