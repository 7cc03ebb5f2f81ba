"""Reading answers out of replies and labels."""

import json
import re
from contextlib import suppress
from typing import Any

from vlm_rl.errors import BadRow

_ANSWER_LABEL = re.compile(r"^(?:the )?(?:final )?answer(?: is\b:?|:)", re.IGNORECASE | re.MULTILINE)
_WRAPPED = re.compile(r"\\text(?:bf)?\{([^{}]*)\}|\*([^*]+)\*|“([^”]+)”")


def boxed_answer(text: str) -> str | None:
    r"""What the last `\boxed{...}` holds; None if there is none or it is never closed."""
    _, found, rest = text.rpartition("\\boxed")
    rest = rest.lstrip()
    if not found or not rest.startswith("{"):
        return None
    depth = 0
    for end, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[1:end].strip()
    return None


def without_thinking(text: str) -> str:
    """What is said after the last thought, and before one that was cut off."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def without_unfinished_thinking(text: str) -> str:
    """A thought that was cut off holds no answer."""
    done, tag, rest = text.rpartition("</think>")
    return done + tag + rest.partition("<think>")[0]


def untagged(label: str) -> str:
    """Some sets store a label as the ideal reply, with its tags or box."""
    return final_answer(label) if re.search(r"<answer>|</think>|\\boxed", label) else label


def final_answer(text: str) -> str:
    """A reply without its thinking, answer tags, box, emphasis, or anything up to its last "Answer:" label."""
    text = without_thinking(text).rpartition("<answer>")[2].partition("</answer>")[0]
    text = (boxed_answer(text) or text).replace("**", "").strip()
    text = _ANSWER_LABEL.split(text)[-1].strip()
    wrapped = _WRAPPED.fullmatch(text.removesuffix("."))
    return "".join(wrapped.groups("")) if wrapped else text


def comparable_answer(text: str) -> str:
    """The final answer, spelled so that replies which agree are equal."""
    return final_answer(text).casefold().strip(" .!")


def reference_texts(ground_truth: Any) -> list[str]:
    """The texts in a label: one text or number, a list of them, or a list of texts as JSON."""
    if isinstance(ground_truth, str) and ground_truth.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(ground_truth)
            if all(isinstance(item, str | None) for item in items):  # [-3, 6] is an interval, and not two answers
                ground_truth = items
    values = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    texts = [text for value in values if (text := _as_text(value))]
    if not texts:
        raise BadRow("reward_model.ground_truth is empty: give the answer as text, or a list of texts")
    return texts


def _as_text(value: Any) -> str:
    if value is None or value != value:  # NaN is how tables spell an empty cell
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float):
        raise BadRow(f"reward_model.ground_truth holds {value!r:.100}: give the answer as text, or a list of texts")
    return untagged(str(value).strip())
