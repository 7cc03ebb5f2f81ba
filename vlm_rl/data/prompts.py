"""A row's prompt and images, put together as messages."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from PIL.Image import Image

from vlm_rl.data.conversations import as_turns
from vlm_rl.data.references import unwrap
from vlm_rl.errors import BadRow
from vlm_rl.types import Message, Observation

MARKER = "<image>"

_Part = str | dict[str, Any] | None  # text, an image that the prompt itself holds, or a marker


def escape(text: str) -> str:
    r"""Keep a quoted marker text: `<image>` is stored as `<\image>`, `<\image>` as `<\\image>`, and so on."""
    return re.sub(r"<(?=\\*image>)", r"<\\", text)


def _unescape(text: str) -> str:
    return re.sub(r"<\\(?=\\*image>)", "<", text)


def build_messages(prompt: Any, images: Any, load: Callable[[Any], Image]) -> Observation:
    """Put `load(reference)` in place of each marker. With no markers, the images open the first user message."""
    references = images if isinstance(images, list) else [] if images is None else [images]
    messages = [(turn["role"], _parts(turn["content"])) for turn in as_turns(prompt)]
    markers = sum(parts.count(None) for _, parts in messages)
    if markers == 0 and references:
        if all(role != "user" for role, _ in messages):
            messages.append(("user", []))
        next(parts for role, parts in messages if role == "user")[:0] = [None] * len(references)
    elif markers != len(references):
        raise BadRow(
            f"the prompt has {markers} {MARKER} marker(s) for {len(references)} image(s): give one marker an image, "
            f"or none; a quoted marker is written {escape(MARKER)}"
        )
    if not any(parts for _, parts in messages):
        raise BadRow("there is neither text nor an image: fill in the prompt")
    waiting = iter(references)
    return tuple(
        Message(role, tuple(part if isinstance(part, str) else load(part or next(waiting)) for part in parts))
        for role, parts in messages
    )


def _parts(content: Any) -> list[_Part]:
    if isinstance(content, str):
        pieces = filter(None, re.split(f"({MARKER})", content))
        return [None if piece == MARKER else _unescape(piece) for piece in pieces]
    if isinstance(content, list):
        return [part for item in content for part in _parts(item)]
    if isinstance(content, Mapping):
        if content.get("type") in ("image", "image_url"):
            return [dict(content) if unwrap(content) else None]
        if content.get("type") in ("text", None):
            return _parts(content.get("text"))
    raise BadRow(f"the prompt holds {content!r:.60}: a message's content must be text, or text and image parts")
