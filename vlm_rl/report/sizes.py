"""Ways to keep a page small, whatever the run's size."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")

LABEL_LENGTH = 120


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` evenly spaced items, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(place * (len(items) - 1) / max(count - 1, 1))] for place in range(count)]


def clip(text: str, length: int = LABEL_LENGTH) -> str:
    """Cuts the middle, since a reply ends with its answer."""
    if len(text) <= length + 40:
        return text
    return f"{text[: length // 2]} [… {len(text) - length:,} characters left out …] {text[-length // 2 :]}"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def script_json(value: Any) -> str:
    """JSON with no `<`, so that nothing in it can end its script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
