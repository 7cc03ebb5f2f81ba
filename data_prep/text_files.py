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

_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1257", "mac_roman", "cp932", "gb18030", "cp949")
_ENOUGH_WORDS = 50  # with fewer, the detector is too often wrong
_ODD_WORD = re.compile(rb"[A-Za-z]*[\x80-\xff][A-Za-z\x80-\xff]*")
# Where Western languages put each character. Other code pages, read as cp1252, put them elsewhere: Gdañsk, Pøíbram.
_WESTERN = re.compile(
    r"""[áâäéíîóôöúüßÿ] | à(?![à-ÿ]) | å | (?<![Pp])ø(?![íá]) | (?<!i)æ | ç(?=[aouãõáâéíóôú]|$) | ñ(?=[aeiouáéíóú])
        | ã(?=[oe]|s?$) | õ(?=e) | è(?![aeiouáí]) | ê(?!dz) | [ìù]$ | (?<!e)ò(?![aeoy])
        | (?<=[aeiou])[ëï] | û | [Œœ](?=[iuIU]) | ð(?=ur)
        | (?<![a-z])[ÀÁÂÄÅÇÉÍÎÑÓÖØÚÜÆ] | (?<=[A-Z])[ÃÈÊËÏÔÕ](?=[A-Z]|$) | ^È$
        | ^[¡¿«“„‘€°©×½¼¾±µ§] | ^[£ºª]$ | [»”“…°®™²€]+$ | (?<=\b[mnN])[³º] | [\xa0–—·•] | [’´]""",
    re.VERBOSE,
)


def detect_encoding(path: str) -> str:
    """Unicode; or cp1252 if that gives Western words; or another code page if there is enough text to tell."""
    # Shown a whole table, the detector goes astray in the numbers and paths.
    with open(path, "rb") as file:
        lines = list(islice((line for line in file if not line.isascii()), 2000))
    sample = b"".join(lines)
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if sum(line.decode(errors="ignore").encode() == line for line in lines) >= len(lines) / 5:
        return "utf-8"  # if only a part is, reading it says so
    words = list(dict.fromkeys(_ODD_WORD.findall(sample)))
    odd = [word for word in words if not _is_western(word.decode("cp1252", "replace"))]
    encoding = "cp1252"
    if odd:
        guess = chardet.detect(sample, include_encodings=_CODE_PAGES, prefer_superset=True)["encoding"]
        mostly_western = len(odd) < len(words) / 10
        if not guess or len(words) < _ENOUGH_WORDS or mostly_western != (codecs.lookup(guess).name == "cp1252"):
            readings = "".join(f"\n  --encoding {page}: {_shown(odd, page)}" for page in _CODE_PAGES)
            raise UserError(
                f"{path} is not UTF-8, and its encoding is ambiguous: save it as UTF-8, or give the option that reads"
                f" it rightly{readings}"
            )
        encoding = guess
    note(f"{path} is not UTF-8. Read as {encoding} it has {_shown(words, encoding)}; if that is wrong, give --encoding")
    return encoding


def _is_western(word: str) -> bool:
    return _WESTERN.sub("", word).isascii() and not re.search(r"[^ -~]{4}", word)


def _shown(words: list[bytes], encoding: str) -> str:
    return ", ".join(word[:30].decode(encoding, "replace") for word in words[:4])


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
