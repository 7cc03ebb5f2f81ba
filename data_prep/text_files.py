"""Text and JSON files, in the encodings that editors save."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace
from typing import Any, TextIO

import chardet
import ijson

from vlm_rl.errors import UserError

from .progress import note

_ENCODINGS = "utf-8 utf-8-sig utf-16 cp1252 cp1250 cp1251 cp1253 cp1254 cp1257 cp932 gb18030 cp949".split()  # noqa: SIM905
_NOT_ASCII_CELL = re.compile(rb"[^,;\t\r\n\x80-\xff]{0,40}[\x80-\xff][^,;\t\r\n]*")
_SAMPLE_LINES, _SAMPLE_LINE_BYTES = 2000, 2**16


def detect_encoding(path: str) -> str:
    """From the cells that are not ASCII: shown a whole table, the detector goes astray in the numbers and paths."""
    with open(path, "rb") as file:
        lines = islice((line for line in file if not line.isascii()), _SAMPLE_LINES)
        cells = [cell for line in lines for cell in _NOT_ASCII_CELL.findall(line[:_SAMPLE_LINE_BYTES])]
    guess = chardet.detect(b" ".join(cells), include_encodings=_ENCODINGS, prefer_superset=True)
    encoding = codecs.lookup(guess["encoding"] or "utf-8").name
    if not encoding.startswith("utf"):
        words = ", ".join(cell[:40].decode(encoding, "replace") for cell in list(dict.fromkeys(cells))[:4])
        note(f"{path} is not UTF-8. Read as {encoding} it has {words}; if that is wrong, give --encoding")
    return encoding


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding) as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text ({error}): save it as UTF-8, or give --encoding") from None


def parse_json(text: str, path: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise UserError(f"{path}, from line {first_line}: its JSON is nested over 1,000 deep: flatten it") from None
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}): fix it") from None


def json_items(path: str, key: str) -> Iterator[dict[str, Any]]:
    """Stream the list under `key`. Parsed whole, the official annotation files take gigabytes."""
    with open(path, "rb") as file:
        recoded = codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek(4)[:4]))
        try:
            # Only `read` is recoded, and ijson would prefer `readinto`.
            yield from ijson.items(SimpleNamespace(read=recoded.read), f"{key}.item", use_float=True)
        except (ijson.JSONError, UnicodeError) as error:
            reason = " ".join(str(error).replace("\\n", " ").split())[:160]
            raise UserError(f"{path} is not valid UTF-8 JSON ({reason}): fix it, or download it again") from None
