"""`data.prompt_template`: the last thing that the user says, reworded."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import SandboxedEnvironment

from vlm_rl.data.conversations import Turns
from vlm_rl.data.prompts import escape
from vlm_rl.errors import BadRow, UserError

_IMAGE_PART = "\ufffc"  # stands for one while the text around it is rendered


class PromptTemplate:
    def __init__(self, text_or_file: str) -> None:
        text, jinja = text_or_file, SandboxedEnvironment(undefined=StrictUndefined)
        try:
            if os.path.isfile(path := os.path.expanduser(text_or_file)):
                text = Path(path).read_text("utf-8-sig").strip()
            self.variables = meta.find_undeclared_variables(jinja.parse(text))
            self._template = jinja.from_string(text)
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"data.prompt_template: {text_or_file} cannot be read ({error}): save it as UTF-8"
            ) from None
        except TemplateSyntaxError as error:
            raise UserError(f"data.prompt_template, line {error.lineno}: {error.message} Correct its Jinja.") from None
        if not self.variables:
            raise UserError(
                f"data.prompt_template={text_or_file!r:.80} is no file, or reads nothing of the row: "
                "give a file, or text that holds {{ content }}"
            )

    def apply(self, turns: Turns, fields: Mapping[str, Any]) -> Turns:
        if not any(turn["role"] == "user" for turn in turns):
            turns = [*turns, {"role": "user", "content": ""}]
        last = max(index for index, turn in enumerate(turns) if turn["role"] == "user")
        parts = content if isinstance(content := turns[last]["content"], list) else [content]
        images = [part for part in parts if _text_of(part) is None]
        said = "".join(_IMAGE_PART if (text := _text_of(part)) is None else text for part in parts)
        try:
            text = self._template.render({**fields, "content": said})
        except Exception as error:  # a template can raise whatever Python can
            raise BadRow(f"data.prompt_template fails ({error}). It can read content, {', '.join(fields)}") from None
        pieces = text.split(_IMAGE_PART) if images else [text]
        if len(pieces) != len(images) + 1:  # it left `content` out, or repeated it
            pieces = [""] * len(images) + [text.replace(_IMAGE_PART, "")]
        content = [part for pair in zip(pieces, [*images, ""], strict=True) for part in pair]
        return [*turns[:last], {"role": "user", "content": content if images else text}, *turns[last + 1 :]]


def as_text(value: Any, with_video: bool = False) -> Any:
    """A field's value, in which a quoted image marker stays text."""
    if isinstance(value, list):
        return [as_text(item, with_video) for item in value]
    return escape(value, with_video) if isinstance(value, str) else value


def _text_of(part: Any) -> str | None:
    if isinstance(part, Mapping):
        return part.get("text") if part.get("type") in ("text", None) else None
    return part if isinstance(part, str) else None
