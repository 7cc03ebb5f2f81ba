"""Conversations as LLaVA, ShareGPT, ms-swift and TRL store them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from vlm_rl.errors import BadRow

Turns = list[dict[str, Any]]

_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:.*\]\s*""", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def is_conversation(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_AS_TEXT.fullmatch(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def as_turns(prompt: Any) -> Turns:
    """Each has `role` and `content`. Text is what the user says."""
    if isinstance(prompt, str) and is_conversation(prompt):
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            raise BadRow(
                f"the prompt {prompt!r:.60} is messages as text, but not JSON: store the list itself"
            ) from None
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(turn, Mapping) and _role(turn) for turn in prompt):
        raise BadRow(f"the prompt is {prompt!r:.60}: make it text, or a list of messages with a role and content")
    return [{"role": _role(turn), "content": turn.get("content" if turn.get("role") else "value")} for turn in prompt]


def split_answer(turns: Turns) -> tuple[Turns, str | None]:
    """The turns that ask, and the text of the assistant's closing one, which the policy must never see."""
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    return turns[:end], text_in(turns[-1]["content"]) or None if end < len(turns) else None


def text_in(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(text_in, content))
    content = content.get("text") if isinstance(content, Mapping) else content
    return "" if content is None else str(content)


def _role(turn: Mapping[str, Any]) -> str:
    role = str(turn.get("role") or turn.get("from") or "").lower()
    return _ROLES.get(role, role)
