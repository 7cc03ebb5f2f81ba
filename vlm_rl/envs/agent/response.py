"""A sampled reply as a chat completion, whole or as a stream of chunks."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from vlm_rl.envs.agent.request import ChatRequest, Function
from vlm_rl.envs.tools.calls import Call, call_texts, read_call
from vlm_rl.types import Reply
from vlm_rl.utils.seeds import derive_seed

MODEL = "policy"


class Answer(NamedTuple):
    """A reply, and the content and tool calls that the program is given for it."""

    reply: Reply
    content: str
    calls: list[Function]
    written: str  # the part of the reply that those two stand for


def answer_to(request: ChatRequest, reply: Reply) -> Answer:
    """The content ends before a stop string. If a tool call cannot be read, the whole reply is content."""
    text = reply.text[: min((reply.text.find(one) for one in request.stop if one in reply.text), default=None)]
    try:
        calls = [read_call(one) for one in call_texts(text)] if request.offered_tools else []
    except ValueError:
        calls = []
    content = text.rsplit("<tool_call>", len(calls))[0].strip() if calls else text
    if request.parallel_tool_calls is False and len(calls) > 1:
        text, calls = text.rsplit("<tool_call>", len(calls) - 1)[0], calls[:1]
    functions = [Function(name=one.name, arguments=_arguments(one, request)) for one in calls]
    # A stop string that closes the call belongs to it.
    return Answer(reply, content, functions, reply.text if reply.text == f"{text}</tool_call>" else text.strip())


def completion(answer: Answer, repeats: int) -> dict[str, Any]:
    """`repeats` counts earlier replies with this text. A program may show ids to the model, so they are not random."""
    reply = answer.reply
    name = f"{derive_seed(reply.text, repeats):x}"
    message: dict[str, Any] = {"role": "assistant", "content": answer.content}
    if answer.calls:
        message["content"] = answer.content or None
        message["tool_calls"] = [
            {"id": f"call_{name}_{place}", "type": "function", "function": call.model_dump()}
            for place, call in enumerate(answer.calls)
        ]
    finish = "length" if reply.truncated or reply.at_own_limit else "tool_calls" if answer.calls else "stop"
    read, said = reply.context_tokens, len(reply.token_ids)
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
        "usage": {"prompt_tokens": read, "completion_tokens": said, "total_tokens": read + said},
    }


def events(whole: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """The server-sent events of a completion. They are sent once the reply is whole."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(whole | {'object': 'chat.completion.chunk', 'usage': None} | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _arguments(call: Call, request: ChatRequest) -> str:
    """Where the model writes every value as text, the tool's schema says which ones are not."""
    arguments = dict(call.arguments)
    schemas = (tool.function.parameters for tool in request.offered_tools if tool.function.name == call.name)
    parameters = next(schemas, None) or {}
    for name, value in call.arguments.items() if call.is_text else ():
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            schema = parameters["properties"][name]
            if not any("string" in one.get("type", ()) for one in (schema, *schema.get("anyOf", ()))):
                arguments[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return json.dumps(arguments, ensure_ascii=False).encode(errors="replace").decode()
