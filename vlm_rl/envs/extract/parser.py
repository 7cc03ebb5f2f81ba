"""The JSON objects in a reply. Numbers keep their spelling, and repeated keys are kept."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

import json_repair

from vlm_rl.envs.answers import without_thinking
from vlm_rl.envs.extract.values import Number

MAX_DEPTH = 32
_LONGEST_REPAIRED = 8000  # characters in a reply; json-repair takes time with their square
_STRING = r""""(?:[^"\\]|\\.)*+"|(?<!\w)'(?:[^'\\\n]|\\.)*+'"""
_BRACKETS = re.compile(rf"""{_STRING}|"(?:[^"\\]|\\.)*+\\?\Z|[{{}}\[\]]""", re.DOTALL)
# A key, other text in quotes, and unquoted text that begins as a number: in an object, and in a list.
_TOKENS = re.compile(
    rf"(?P<key>{_STRING}|(?<=[{{,\n]) *+[^\W\d]\w*+)(?=\s*+:(?!//))|{_STRING}"
    r"""|(?P<lead>:\s*+)(?P<value>-?\d(?:(?! //| #)[^][{}\n,"'\\]|,\d)*+)"""
    r"|(?<=[\[,])(?P<gap>\s*+)(?P<item>-?\d[-+\w./]*+)(?=\s*+(?:[,\]]|\Z))",
    re.DOTALL,
)
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MARK = "\ue000"  # a private-use character, which no document holds


class Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object's keys and values, in order."""


def strict_json(text: str) -> Any:
    return json.loads(
        text, object_pairs_hook=Pairs, parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False
    )


@lru_cache(maxsize=16)  # each reward part reads the same reply
def objects_in(reply: str) -> list[Pairs]:
    """The outermost objects of the final answer, whatever text or code fences are around them."""
    answer = without_thinking(reply)
    answer = " ".join(part.partition("</answer>")[0] for part in answer.split("<answer>")[1:]) or answer
    found = []
    for text, depth in dict.fromkeys(_object_texts(answer)):
        if depth > MAX_DEPTH:
            return []
        try:
            found.append(strict_json(text))
        except ValueError:
            if ":" not in text:  # it is prose, such as {total}
                continue
            if len(answer) > _LONGEST_REPAIRED or text.count("(") - text.count(")") > MAX_DEPTH:
                return []
            found += _repaired(text)
    return found


def _object_texts(text: str) -> Iterator[tuple[str, int]]:
    """Each object's text, and how deeply it is nested. The last may be cut off."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        opened, deepest, end = [], 0, len(text)
        for token in _BRACKETS.finditer(text, start):
            if token[0] in ("{", "["):
                opened.append(token[0])
                if (deepest := max(deepest, len(opened))) > MAX_DEPTH:
                    break
            elif token[0] == "]" and opened[-1] == "[":
                opened.pop()
            elif token[0] == "}":
                while opened.pop() != "{":
                    pass
                if not opened:
                    end = token.end()
                    break
        yield text[start:end].rstrip("` \n"), deepest


def _repaired(text: str) -> list[Pairs]:
    """json-repair keeps only the last of a repeated key, and reads 007 as 7. So keys and numbers are marked first."""
    serial = count()
    if '"' not in text:
        text = re.sub("[“”]", '"', text)

    def marked(token: re.Match[str]) -> str:
        if key := token["key"]:
            name = key[1:-1] if key[0] in "'\"" else key.strip()
            return f' "{name}{_MARK}{next(serial)}"'
        number = token["value"] or token["item"]
        return f'{token["lead"] or token["gap"]}"{number.strip()}{_MARK}" ' if number else token[0]

    with suppress(ValueError, RecursionError):
        value = _unmarked(json_repair.loads(_TOKENS.sub(marked, text), skip_json_loads=True))
        return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, Pairs) and one]
    return []


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return Pairs((_unmarked(key), _unmarked(item)) for key, item in value.items())
    if isinstance(value, list):
        return list(map(_unmarked, value))
    if not isinstance(value, str) or _MARK not in value:
        return value
    text = re.sub(rf"{_MARK}\d*", "", value)
    return Number(text) if value.endswith(_MARK) and _JSON_NUMBER.fullmatch(text) else text
