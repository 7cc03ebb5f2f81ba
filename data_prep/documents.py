"""Rows for `env=extract` and `env=ocr`."""

import ast
import datetime
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from vlm_rl.data.folders import split_named_in
from vlm_rl.data.text_files import open_text
from vlm_rl.envs.extract.truth import json_text, truth_of
from vlm_rl.errors import BadRow, UserError

from .cells import is_blank, shown_text, text
from .examples import Example, Fields, Outcome, asked, attempt, extra_of, some_images
from .image_refs import ImageRef, image_file
from .progress import note
from .source import Source

FIELD = "field."  # begins the name of a column that `--fields` chose
OCR_PROMPT = "Transcribe the text in this image."

_UNASKED = "Extract this document's fields as JSON, in this form: "
_LONGEST_FORM = 4000  # characters
_ISO_DATE = "YYYY-MM-DD"
_LABEL_FILES = {"ocr": (".txt", ".gt.txt"), "extract": (".json", ".txt")}


def extract(row: Fields, images: Sequence[ImageRef]) -> Example:
    columns = {name.removeprefix(FIELD): _field(cell) for name, cell in row.items() if name.startswith(FIELD)}
    if not any(columns.values()) and is_blank(row.get("answer")):
        raise BadRow(f"{'every field' if columns else 'the answer'} is empty: fill it in")
    truth = json_text(truth_of(columns or _object(row["answer"])))
    prompt = _UNASKED if is_blank(row.get("question")) else asked(row, images)
    category = text(row.get("category")) or "document"
    return Example("extract", prompt, some_images(images, row), truth, category, extra_of(row))


def ocr(row: Fields, images: Sequence[ImageRef]) -> Example:
    if (truth := shown_text(row.get("answer"))) is None and not isinstance(row.get("answer"), str):
        raise BadRow('the text is missing: fill it in, or give "" for an image with no text')
    prompt = OCR_PROMPT if is_blank(row.get("question")) else asked(row, images)
    category = text(row.get("category")) or ("text" if truth else "no text")
    return Example("ocr", prompt, some_images(images, row), truth or "", category, extra_of(row))


def with_form(outcomes: Iterable[Outcome], form: Callable[[], str]) -> Iterator[Outcome]:
    """Completes the prompt of each row that has no question."""
    for outcome in outcomes:
        if isinstance(outcome, Example) and outcome.prompt == _UNASKED:
            outcome.prompt += form()
        yield outcome


def form_of(outcomes: Iterable[Outcome]) -> str:
    """The keys of all rows that have no question. A row's own keys would tell which fields its document has."""
    form: Any = None
    for outcome in outcomes:
        if isinstance(outcome, Example) and outcome.prompt == _UNASKED:
            form = _merged(form, truth_of(outcome.ground_truth))
            if len(json_text(form)) > _LONGEST_FORM:
                raise UserError(
                    f"{outcome.where}: the rows so far have too many different keys to list in one prompt: "
                    "add a column called question, which says what to extract"
                )
    note(f"rows with no question are asked: {_UNASKED}{json_text(form)}")
    return json_text(form)


def count_empty(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """An empty cell may be a blank page, or a label that was forgotten."""
    empty, rows = [], 0
    for outcome in outcomes:
        if isinstance(outcome, Example) and not outcome.ground_truth:
            empty.append(outcome.where)
        rows += 1
        yield outcome
    if len(empty) == rows > 1:
        raise UserError(f"{empty[0]}: this text and all others are empty: fill them in, or set --column answer=NAME")
    if empty:
        note(f"{len(empty):,} row(s) have an empty text, and teach the model to say nothing. The first: {empty[0]}")


def read_label_files(
    source: Source, images: Sequence[str], env: str, encoding: str | None
) -> dict[str, Iterator[Outcome]]:
    """Each image is labelled by the file beside it that has the same name. Empty if no image has one."""

    def label_file(image: str) -> str | None:
        stem = PurePosixPath(image).with_suffix("")
        return next(filter(source.exists, (f"{stem}{suffix}" for suffix in _LABEL_FILES[env])), None)

    def example(image: str) -> Example:
        if not (name := label_file(image)):
            raise BadRow(f"it has no label: add {PurePosixPath(image).stem}{_LABEL_FILES[env][0]} beside it")
        with open_text(source.fetch(name), encoding, other_fix=", or name its encoding with --encoding") as file:
            row = {"id": image, "answer": file.read()}
        return (ocr if env == "ocr" else extract)(row, [image_file(source.fetch(image))])

    by_split = defaultdict(list)
    for image in images if any(map(label_file, images)) else ():
        folder, is_inside, _ = image.partition("/")
        by_split[(is_inside and split_named_in(folder)) or "train"].append(image)
    return {
        split: (attempt(f"{source.name}/{image}, row {number}", example, image) for number, image in enumerate(own))
        for split, own in by_split.items()
    }


def _field(cell: Any) -> Any:
    if isinstance(cell, datetime.date):
        return str(cell).removesuffix(" 00:00:00")
    return cell if isinstance(cell, list | dict) else shown_text(cell)


def _object(cell: Any) -> Any:
    if isinstance(cell, str) and (cell := text(cell)) and re.match(r"\{\s*'", cell):  # as pandas writes a dict
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return cell


def _merged(form: Any, value: Any) -> Any:
    """`form`, with the keys of `value` too."""
    if is_blank(value):
        return form
    if isinstance(form, list) or isinstance(value, list):
        item = form[0] if isinstance(form, list) else form
        for one in value if isinstance(value, list) else [value]:
            item = _merged(item, one)
        return [item]
    if isinstance(value, dict):
        known = form if isinstance(form, dict) else {}
        return known | {key: _merged(known.get(key), item) for key, item in value.items()}
    if isinstance(form, dict):
        return form
    # The reward cannot tell that 05/03/2018 is 2018-03-05, so the model must be asked for that format.
    return _ISO_DATE if form in (None, _ISO_DATE) and re.fullmatch(r"\d{4}-\d\d-\d\d", str(value)) else "..."
