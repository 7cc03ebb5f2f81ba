"""What the prompts of a training set have in common, so that a new image can be asked about in the same words."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vlm_rl.data.conversations import Turns, is_conversation
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.layout import Layout, source_name
from vlm_rl.data.prompts import MARKER, VIDEO_MARKER, escape
from vlm_rl.errors import BadRow

_OPENING = re.compile(rf"(?:(?:{MARKER}|{VIDEO_MARKER})\s*)*")
_SENTENCE_END = re.compile(r"(?<=[.?!])\s|\n")


@dataclass(slots=True)
class Question:
    """The prompt as the data stores it: before the template, the system prompt and the env's instruction."""

    text: str | None = None  # the last user message; None if it differs from row to row
    before: Turns | None = field(default_factory=list)  # the messages before it; None if they differ
    opening: str = ""  # the markers that open every last message
    ending: str = ""  # the sentences that close every last message, such as the format of the answer
    column: str = "prompt"  # a template may read the prompt by this name
    data_source: str = ""

    def prompt(self, asked: Any, images: int, videos: int | None, system: str | None = None) -> Any:
        """A row's prompt cell. `asked` is a question or a conversation, or None for the training set's own question."""
        if is_conversation(asked):
            return asked
        text = self.text if asked is None else self._worded(asked, images, videos)
        if text is None:
            raise BadRow("the question is empty: fill it in")
        before = self.before or []
        if system:
            before = [{"role": "system", "content": system}, *(one for one in before if one["role"] != "system")]
        return [*before, {"role": "user", "content": text}] if before else text

    def _worded(self, asked: str, images: int, videos: int | None) -> str:
        def places_all(text: str) -> bool:
            return text.count(MARKER) == images and (videos is None or text.count(VIDEO_MARKER) == videos)

        if not places_all(asked):
            asked = self.opening * places_all(self.opening) + escape(asked, videos is not None)
        return asked if self.ending.strip() in asked else asked + self.ending


def questions_of(dataset: Dataset, env_of: Callable[[int], str]) -> dict[str, Question]:
    """By the env's name. Every row is read, because a sorted set changes its question late."""
    shared: dict[str, _Shared] = {}
    for index, (layout, cells) in enumerate(dataset.prompt_cells()):
        if (env := env_of(index)) not in shared:
            shared[env] = _Shared()
        with suppress(BadRow):
            shared[env].add(layout, cells)
    return {env: question for env, one in shared.items() if (question := one.result())}


class _Shared:
    def __init__(self) -> None:
        self._question: Question | None = None
        self._last: Mapping[str, Any] | None = None
        self._suffix = ""  # of all last messages
        self._sentences: set[str] = set()  # the ends of that suffix which begin a sentence in some row

    def add(self, layout: Layout, cells: Mapping[str, Any]) -> None:
        if cells == self._last:
            return
        self._last = cells
        turns = [{"role": one["role"], "content": _marked(one["content"])} for one in layout.asking_turns(cells)]
        text = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
        opening = _OPENING.match(text)[0]  # type: ignore[index]
        if (question := self._question) is None:
            source = source_name(cells.get("data_source"))
            question = self._question = Question(text, turns, opening, "", layout.prompt or "prompt", source)
            self._suffix = text[len(opening) :]
        if text != question.text or layout.has_options:
            question.text = None
        if turns != question.before:
            question.before = None
        if opening != question.opening:
            question.opening = ""
        if not text.endswith(self._suffix):
            self._suffix = os.path.commonprefix([self._suffix[::-1], text[::-1]])[::-1]  # noqa: RUF071
        ends = _SENTENCE_END.finditer(text, len(text) - len(self._suffix))
        self._sentences.update(text[end.start() :] for end in ends)

    def result(self) -> Question | None:
        if (question := self._question) and question.text is None:
            endings = (one for one in self._sentences if self._suffix.endswith(one) and not re.search("<(im|vid)", one))
            question.ending = max(endings, key=len, default="")
        return question


def _marked(content: Any) -> str:
    """A message's content as text, with a marker for each image and video."""
    if isinstance(content, list):
        return "".join(map(_marked, content))
    if isinstance(content, Mapping):
        kind = str(content.get("type")).removesuffix("_url")
        return f"<{kind}>" if kind in ("image", "video") else _marked(content.get("text"))
    return "" if content is None else str(content)
