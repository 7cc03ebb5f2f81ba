"""Writes the list of config keys in docs/keys.md, and verl's in docs/migrating.md: python -m tests.docs.keys"""

import ast
import inspect
import io
import json
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from vlm_rl.config import verl_keys
from vlm_rl.settings import Settings
from vlm_rl.settings.algorithm import ViewSettings
from vlm_rl.settings.curriculum import StageSettings
from vlm_rl.settings.fields import choices_text, range_text

PAGE = Path(__file__).parents[2] / "docs" / "keys.md"
MIGRATING = PAGE.with_name("migrating.md")
MARK = "<!-- The rest is written from vlm_rl/settings/ by `python -m tests.docs.keys`. -->\n"

_ENTRIES = {"algorithm.views": ("NAME", ViewSettings), "curriculum.stages": ("N", StageSettings)}
_TYPES = {bool: "true, false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a mapping"}


@dataclass(frozen=True)
class Key:
    name: str
    default: Any
    takes: str
    meaning: str


def keys_of(section: type = Settings, prefix: str = "") -> Iterator[Key]:
    meanings, defaults = meanings_in(inspect.getsource(section)), section()
    for field in fields(section):
        name, default = prefix + field.name, getattr(defaults, field.name)
        if is_dataclass(default):
            yield from keys_of(type(default), f"{name}.")
            continue
        yield Key(name, default, _takes(field.type), meanings.get(field.name, ""))
        if name in _ENTRIES:
            placeholder, entry = _ENTRIES[name]
            yield from keys_of(entry, f"{name}.{placeholder}.")


def meanings_in(source: str) -> dict[str, str]:
    """Of a class's fields: the comment after each, or else the lines of comment just above it."""
    after: dict[int, str] = {}
    alone: dict[int, str] = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            (alone if token.line.lstrip().startswith("#") else after)[token.start[0]] = token.string.lstrip("# ")

    def above(line: int) -> list[str]:
        return [*above(line - 1), alone[line - 1]] if line - 1 in alone else []

    return {
        node.target.id: " ".join(
            [after[line] for line in range(node.lineno, node.end_lineno + 1) if line in after] or above(node.lineno)
        )
        for node in ast.parse(source).body[0].body
        if isinstance(node, ast.AnnAssign)
    }


def current_page() -> str:
    """The page as it is down to the mark, and then a table for each section."""
    written, mark, _ = PAGE.read_text(encoding="utf-8").partition(MARK)
    assert mark, f"{PAGE} has lost the line {MARK}"
    keys, lines = sorted(keys_of(), key=lambda key: "." in key.name), []
    names = "|".join(re.escape(key.name) for key in keys if "." in key.name)
    for section, own in groupby(keys, lambda key: key.name.partition(".")[0] if "." in key.name else "Top level"):
        lines += ["", f"## {section}", "", "| key | default | takes | meaning |", "|---|---|---|---|"]
        for key in own:
            meaning = re.sub(rf"(`.*?`)|\b(?:{names})\b(?:=\w+)?", lambda one: one[1] or f"`{one[0]}`", key.meaning)
            meaning = re.sub(r"\bNone\b", "null", meaning).replace("|", r"\|")
            lines.append(f"| `{key.name}` | `{_as_typed(key.default)}` | {key.takes} | {meaning} |")
    return written + MARK + "\n".join(lines) + "\n"


def current_migrating_page() -> str:
    """The page, with a row of its table of verl's keys for each of ours."""
    rows = ["| verl | vlm_rl |", "|---|---|"]
    for ours in dict.fromkeys(key.ours for key in verl_keys.KEYS.values()):
        theirs = {name: key for name, key in verl_keys.KEYS.items() if key.ours == ours}
        star = "" if all(key.is_copied for key in theirs.values()) else r" \*"
        rows.append(f"| {', '.join(f'`{name}`' for name in theirs)} | `{ours}`{star} |")
    table = r"(?m)^\| verl \| vlm_rl \|\n(\|.*\n)*"
    page, count = re.subn(table, lambda _: "\n".join(rows) + "\n", MIGRATING.read_text(encoding="utf-8"))
    assert count == 1, f"{MIGRATING} has lost the table's first line"
    return page


def _takes(annotation: Any) -> str:
    members = get_args(annotation)
    kind = members[0] if type(None) in members else annotation
    plain = getattr(kind, "__origin__", kind)
    return choices_text(kind) or ", ".join(filter(None, [_TYPES.get(plain), range_text(kind)]))


def _as_typed(value: Any) -> str:
    if isinstance(value, float):
        return re.sub(r"e-0", "e-", f"{value:g}")
    return value if value and isinstance(value, str) else json.dumps(value, separators=(",", ":"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
    MIGRATING.write_text(current_migrating_page(), encoding="utf-8")
    print(f"Wrote {PAGE} and {MIGRATING}")
