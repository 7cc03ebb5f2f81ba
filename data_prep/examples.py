"""What each env needs of a row. Converters find the fields; these functions check them and word the prompt."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm_rl.envs.answers import untagged
from vlm_rl.envs.classify.rewards import label_of
from vlm_rl.errors import BadRow

from .cells import is_blank, items, place, position, required_text, split_position, text
from .image_refs import ImageRef

GEOSPOT_PROMPT = "Where was this photo taken? Give the country, region, city and coordinates (latitude, longitude)."
GEO3K_INSTRUCTION = r"Work it out step by step inside <think> </think> tags, then give the final answer in \boxed{}."
GEO3K_SOURCE = "hiyouga/geometry3k"  # verl picks its reward by this name
CAPTION_PROMPT = "Describe the image in one sentence."
CLASSIFY_PROMPT = "What does this photo show?"

_TRUTH = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
_VQA_TYPES = {"count": "counting", "exist": "existence", "exists": "existence", "attributes": "attribute"}
_VQA_OPENINGS = {
    "counting": r"how many|what number of",
    "existence": r"(is|are) there (?!.*\b(than|same|equal)\b)",
    "attribute": r"what (is the )?(colou?r|shape|size|material)",
}

Fields = Mapping[str, Any]


@dataclass(slots=True)
class Example:
    data_source: str
    prompt: str
    images: Sequence[ImageRef]
    ground_truth: str
    category: str | None
    extra: dict[str, Any] = field(default_factory=dict)
    where: str = ""  # the file and row, for messages
    system: str = ""
    videos: Sequence[ImageRef | list[ImageRef]] | None = None  # files or lists of frames; None: no such column


Outcome = Example | BadRow


def attempt(where: str, build: Callable[..., Example], *arguments: Any) -> Outcome:
    """The row's example, or what is wrong with it, so that all bad rows can be named at once."""
    try:
        example = build(*arguments)
    except BadRow as error:
        return BadRow(f"{where}: {error}")
    except KeyError as error:
        return BadRow(f"{where}: the key {error} is missing")
    example.where = where
    return example


def geospot(row: Fields, images: Sequence[ImageRef]) -> Example:
    if len(some_images(images)) > 1:
        raise BadRow(f"there are {len(images)} images: give one")
    names = {level: place(row.get(level), level) for level in ("country", "region", "city")}
    coordinates = [row.get("lat"), row.get("lon")]
    lat, lon = position(*(split_position(row.get("coordinates")) if all(map(is_blank, coordinates)) else coordinates))
    if lat is None and not any(names.values()):
        raise BadRow("there is no label: give a country, region, city or coordinates")
    truth = _json({**names, "lat": lat, "lon": lon})
    category = text(row.get("category")) or names["country"]
    return Example("geospot", GEOSPOT_PROMPT, images, truth, category, extra_of(row, country=names["country"]))


def geo3k(row: Fields, images: Sequence[ImageRef]) -> Example:
    answer = untagged(required_text(row.get("answer"), "answer"))
    choices = [required_text(choice, "choice") for choice in items(row.get("choices"))]
    if choices and answer not in choices and re.fullmatch("[A-Za-z]", answer):
        if (number := ord(answer.upper()) - ord("A")) >= len(choices):
            raise BadRow(f"the answer is {answer}, but there are {len(choices)} choices: correct it")
        answer = choices[number]
    elif choices and answer not in choices and answer in map(str, range(len(choices) + 1)):
        raise BadRow(f"the answer {answer} is none of the choices: give the right one's text or letter, not its number")
    prompt = f"{asked(row, images)} {GEO3K_INSTRUCTION}"
    category = text(row.get("category")) or "geometry"
    return Example(GEO3K_SOURCE, prompt, images, answer, category, extra_of(row, choices=choices or None))


def vqa(row: Fields, images: Sequence[ImageRef]) -> Example:
    question = asked(row, some_images(images, row))
    given = [item["answer"] if isinstance(item, Mapping) else item for item in items(row.get("answer"))]
    answers = _texts([("yes" if item else "no") if isinstance(item, bool) else item for item in given], "answer")
    if kind := text(row.get("category")):
        category = _VQA_TYPES.get(kind.lower(), kind.lower())
    else:
        category = next((name for name, words in _VQA_OPENINGS.items() if re.match(words, question, re.I)), "other")
    return Example(
        "vqa", question, images, answers[0] if len(answers) == 1 else _json(answers), category, extra_of(row)
    )


def nlvr2(row: Fields, images: Sequence[ImageRef]) -> Example:
    statement, label = asked(row, some_images(images, row)), required_text(row.get("answer"), "label")
    if not (truth := _TRUTH.get(untagged(label).lower().rstrip("."))):
        raise BadRow(f"the label is {label!r:.60}: make it true or false")
    # NLVR2's identifier is split-set-pair-sentence.
    identifier = re.fullmatch(r"(\w+-\d+)-\d+(-\d+)", text(row.get("id")) or "")
    sentence_id = text(row.get("sentence_id")) or ("".join(identifier.groups()) if identifier else statement)
    category = text(row.get("category")) or ("one image" if len(images) == 1 else "image pair")
    return Example("nlvr2", statement, images, truth, category, extra_of(row, sentence_id=sentence_id))


def caption(row: Fields, images: Sequence[ImageRef]) -> Example:
    references = _json(_texts(items(row.get("answer")), "caption"))
    prompt = _usual(CAPTION_PROMPT, images) if is_blank(row.get("question")) else asked(row, images)
    category = text(row.get("category")) or "caption"
    return Example("caption", prompt, some_images(images, row), references, category, extra_of(row))


def classify(row: Fields, images: Sequence[ImageRef]) -> Example:
    label, *others = _texts(items(row.get("label")), "label")
    if others:
        raise BadRow(f"there are {1 + len(others)} labels: give one")
    prompt = _usual(CLASSIFY_PROMPT, images) if is_blank(row.get("question")) else asked(row, images)
    category = text(row.get("category")) or label
    return Example("classify", prompt, some_images(images, row), label_of(label), category, extra_of(row))


def custom(env: str, row: Fields, images: Sequence[ImageRef]) -> Example:
    answer = row.get("answer")
    truth = _json(answer) if isinstance(answer, list | dict) else required_text(answer, "answer")
    return Example(env, asked(row, images), images, truth, text(row.get("category")) or env, extra_of(row))


def asked(row: Fields, images: Sequence[ImageRef]) -> str:
    """Without the markers that other tools put before or after it. Inside a sentence, `<image>` is text."""
    question = text(row.get("question")) or ""
    for _ in images:
        question = re.sub(r"^<image>\s*|\n<image>$", "", question, count=1)
    for _ in items(row.get("video")):
        question = re.sub(r"^<video>\s*|\n<video>$", "", question, count=1)
    return required_text(question, "question")


def _usual(prompt: str, images: Sequence[ImageRef]) -> str:
    return prompt if images else re.sub("photo|image", "video", prompt)


def some_images(images: Sequence[ImageRef], row: Fields | None = None) -> Sequence[ImageRef]:
    """Or none, if the `row` has a video."""
    if not images and not items((row or {}).get("video")):
        raise BadRow("there is no image: give one, or delete the row if it holds units or totals")
    return images


def _texts(values: list[Any], field: str) -> list[str]:
    return [required_text(value, field) for value in values or [None]]


def extra_of(row: Fields, **more: Any) -> dict[str, Any]:
    return {"id": text(row.get("id")), **more}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
