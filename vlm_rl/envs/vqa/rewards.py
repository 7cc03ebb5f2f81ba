"""The VQA v2 metric."""

import re
from collections.abc import Sequence
from unicodedata import category

from vlm_rl.envs.answers import final_answer, reference_texts
from vlm_rl.types import Metrics, Reply, Task

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_DROPPED = re.compile(r"['’]|(?<=\d),(?=\d)|\.(?!\d)")
_SEPARATORS = re.compile(r"""[;/\[\]"{}()=+\\_><@`,?!]|(?<=\S)-|-(?!\d)""")  # a minus sign stays
_PUNCTUATION = ("Po", "Ps", "Pe", "Pi", "Pf")  # of any script, but for dashes
_ARTICLES = ("a", "an", "the")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_LETTERS = re.compile(r"[(\[]?[A-J][)\].:]*(?:(?:\s*[,;/&、]\s*|\s+)(?:and\s+)?[(\[]?[A-J][)\].:]*)*", re.IGNORECASE)
_WITH_ITS_TEXT = re.compile(r"[(\[]?([A-J])(?:[)\]、][.:]?\s*|[.:]\s+|\s[-–]\s)(.+)", re.IGNORECASE | re.DOTALL)
_ANOTHER_OPTION = re.compile(r"(?<![\w'’-])(?:[A-Ja-j][):]|[A-J]\.(?:\s|$)|(?:or|and|not) \(?[A-J]\b|^[A-J]$)")


def normalize(answer: str) -> str:
    """Lower case, with digits for number words, and without punctuation or articles."""
    text = _DROPPED.sub("", answer.translate(_FULL_WIDTH).lower())
    text = "".join(" " if not one.isascii() and category(one) in _PUNCTUATION else one for one in text)
    words = [_DIGITS.get(word, word) for word in _SEPARATORS.sub(" ", text).split()]
    # A closing "a" is no article: vitamin A. And "the" or "?" may be all there is, and must not equal an empty reply.
    kept = [word for word in words[:-1] if word not in _ARTICLES] + [
        one for one in words[-1:] if one not in ("an", "the")
    ]
    return " ".join(kept or words) or answer.strip()


def _letters(text: str) -> frozenset[str] | None:
    """The options that a text consists of, as in `B`, `(b)` or `A, C`."""
    text = text.translate(_FULL_WIDTH).strip(" 。")
    return frozenset(re.findall(r"\b[a-j]\b", text.lower())) if len(text) < 100 and _LETTERS.fullmatch(text) else None


def _matches(answer: str, reference: str) -> bool:
    if not (wanted := _letters(reference)):
        return normalize(reference) == normalize(answer)
    answer = re.sub(r"^(?:option|choice)s?\s+", "", answer.translate(_FULL_WIDTH), flags=re.IGNORECASE)
    if given := _letters(" ".join(answer) if len(wanted) > 1 and re.fullmatch("[A-J]+", answer) else answer):
        return given == wanted
    if option := _WITH_ITS_TEXT.fullmatch(answer):
        return {option[1].lower()} == wanted and not _ANOTHER_OPTION.search(option[2])
    return len(wanted) == 1 and normalize(reference) == normalize(answer)


def soft_accuracy(answer: str, references: Sequence[str]) -> float:
    return credit(sum(_matches(answer, reference) for reference in references), len(references))


def credit(matches: int, references: int) -> float:
    """min(1, matches / 3), averaged over leaving out each reference. Of fewer than four, any one is right."""
    if references < 4:
        return float(matches > 0)
    return (matches * min(3, matches - 1) + (references - matches) * min(3, matches)) / (3 * references)


def accuracy(reply: Reply, task: Task) -> Metrics:
    score = soft_accuracy(final_answer(reply.text), reference_texts(task.row.ground_truth))
    return {"score": score, "accuracy": score}
