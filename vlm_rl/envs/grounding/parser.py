"""Reading boxes and points out of a reply, in the model's own coordinates."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from vlm_rl.envs.answers import final_answer
from vlm_rl.envs.grounding.objects import Located, comparable, is_number

_KEYS = ("bbox_2d", "box_2d", "bbox", "box", "point_2d", "point")
_N = r"\s*(-?\d{1,8}(?:\.\d+)?)\s*"
# Qwen2-VL's two corners, InternVL's four numbers, or a point.
_BARE = re.compile(rf"\({_N},{_N}\)\s*,\s*\({_N},{_N}\)|[\[(]{_N},{_N}(?:,{_N},{_N})?[\])]")
_MARKUP = re.compile(r"<[^<>]*>|[\[\](),:;.\"'`*]")


def read_objects(text: str, labels: Collection[str]) -> list[Located] | None:
    """None unless the reply gives some, or an empty list. Outside JSON, a name counts if it is one of `labels`."""
    text = final_answer(text)
    found = list(_in_json(text)) or list(_bare(text, labels))
    return found if found or re.search(r"\[\s*\]", text) else None


def _in_json(text: str) -> Iterator[Located]:
    """Object by object, so that a list that was cut off keeps its whole ones."""
    for piece in re.findall(r"\{[^{}]*\}", text):
        with suppress(ValueError, RecursionError):
            fields = json.loads(piece)
            numbers = next((fields[key] for key in _KEYS if key in fields), None)
            if isinstance(numbers, list) and len(numbers) in (2, 4) and all(map(is_number, numbers)):
                yield Located(str(fields.get("label") or ""), tuple(numbers))


def _bare(text: str, labels: Collection[str]) -> Iterator[Located]:
    label, end = "", 0
    for match in _BARE.finditer(text):
        if words := comparable(_MARKUP.sub(" ", text[end : match.start()])):
            label = max((one for one in labels if f" {words}".endswith(f" {comparable(one)}")), key=len, default="")
        end = match.end()
        yield Located(label, tuple(float(number) for number in match.groups() if number))
