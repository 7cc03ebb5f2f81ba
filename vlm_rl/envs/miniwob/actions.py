"""What an agent sees of a page, what it can do there, and how a reply says it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from vlm_rl.envs.grounding.coordinates import CONVENTIONS, Coordinates

SCALE = 3  # screenshot pixels for each of the page's, whose text is only 10 high
SCREENSHOT_SIZE = (160 * SCALE, 210 * SCALE)
_KEYS = ("Enter", "Tab", "Backspace", "ArrowUp", "ArrowDown")
_CALL = re.compile(
    r"click\(\s*(?P<first>\d{1,4}(\.\d+)?)\s*,\s*(?P<second>\d{1,4}(\.\d+)?)\s*\)"
    r'|type\("(?P<text>[ -~]{1,64}?)"\)'
    rf"|press\((?P<key>{'|'.join(_KEYS)})\)"
)


class Click(NamedTuple):
    x: int  # in the screenshot's pixels
    y: int


@dataclass(frozen=True)
class Type:
    text: str


@dataclass(frozen=True)
class Press:
    key: str  # as miniwob writes it, such as <Enter>


Action = Click | Type | Press


class Page(NamedTuple):
    done: bool = False
    success: bool = False
    screenshot: str = ""  # a PNG as a data URL; none once the task is done
    instruction: str = ""
    labels: tuple[tuple[str, Click], ...] = ()  # each element's text, and its centre


def named_element(reply: str, page: Page) -> Click | None:
    """A click on the element whose text comes first in the reply. Case and a final full stop only break ties."""
    found = []
    for text, centre in page.labels:
        words = re.escape(text.rstrip(".,") or text)
        if match := re.search(rf"(?<!\w){words}(?!\w)", reply, re.IGNORECASE):
            exact = len(text) * reply.startswith(text, match.start())
            found.append(((match.start(), -match.end(), -exact), centre))
    return min(found)[1] if found else None


def describe_calls(coordinates: Coordinates) -> str:
    point = "y, x" if coordinates.y_first else "x, y"
    return (
        f"click({point}), with coordinates {CONVENTIONS[coordinates.convention]}\n"
        'type("text"), into the field that has the focus\n'
        f"press(KEY), where KEY is one of {', '.join(_KEYS)}"
    )


def called_action(reply: str, coordinates: Coordinates) -> Action | None:
    """The first of `describe_calls` in the reply. A click outside the screenshot is no action."""
    if not (call := _CALL.search(reply)):
        return None
    if not call["first"]:
        return Type(call["text"]) if call["text"] else Press(f"<{call['key']}>")
    x, y = map(round, coordinates.to_image([float(call["first"]), float(call["second"])]))
    return Click(x, y) if x < coordinates.size[0] and y < coordinates.size[1] else None
