"""Finding which of a set of labels a reply names."""

import re
from collections.abc import Iterable, Iterator
from unicodedata import normalize

from vlm_rl.envs.answers import final_answer

# An env or a reward whose answers are labels puts these in `info`, and evaluation's label controls read them.
LABEL, ANSWER = "_label", "_answer"

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character counts as a word
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?<!\w)-?\d+(?:\.\d+)?(?!\w)|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+(?:[+#]+|-(?!\w))?"
)
_NEGATED = re.compile(r"\b(not|no|nor|neither|than|\w+n t)( (a|an|the))?$")

Words = tuple[str, ...]


def words_of(text: str) -> Words:
    """The same for `Bell_pepper`, `bell-pepper` and `Bell pepper.`"""
    return tuple(_WORD.findall(normalize("NFKC", text).casefold())) or tuple(text.split())


class LabelSet:
    """Labels that differ only in case or punctuation are one, under the spelling that came first."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._spelling: dict[Words, str] = {}
        for label in labels:
            self._spelling.setdefault(words_of(label), label)
        plurals = {plural: label for words, label in self._spelling.items() for plural in _plurals(words)}
        self._forms = plurals | self._spelling
        self._longest = max(map(len, self._forms), default=0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._spelling.values())

    def __len__(self) -> int:
        return len(self._spelling)

    def spelling(self, label: str) -> str | None:
        return self._spelling.get(words_of(label))

    def named_in(self, reply: str) -> list[str]:
        """Each once, in order. The longest name wins, so `hot dog` names no dog, and nor does `not a dog`."""
        words, named, start = words_of(final_answer(reply)), [], 0
        while start < len(words):
            ends = range(min(start + self._longest, len(words)), start, -1)
            end = next((end for end in ends if words[start:end] in self._forms), None)
            if end and not _NEGATED.search(" ".join(words[max(start - 3, 0) : start])):
                named.append(self._forms[words[start:end]])
            start = end or start + 1
        return list(dict.fromkeys(named))


def _plurals(words: Words) -> list[Words]:
    """And the singular, of a label such as `cats`."""
    if not words or len(last := words[-1]) < 3 or not last.isalpha():
        return []
    forms = (f"{last}s", f"{last}es", re.sub("y$", "ies", last), re.sub("ies$", "y", last), re.sub("s$", "", last))
    return [(*words[:-1], form) for form in (*forms, re.sub("(?<=[osxh])es$", "", last))]
