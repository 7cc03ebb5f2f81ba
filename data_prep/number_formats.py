"""A workbook keeps 50% as 0.5 and 007 as 7. What was typed survives only in the cell's number format."""

import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, Self

from vlm_rl.errors import BadRow

_LITERAL = r"""(?:"[^"]*"|\\.|_.|\[\$[^\]]*\]|[$€£¥% ])*"""
_SIMPLE = re.compile(rf"({_LITERAL})([#,]*)(0+)(?:\.(0*)(#*))?({_LITERAL})")


class Formatted(float):
    number_format: str

    def __new__(cls, value: float, number_format: str = "") -> Self:
        number = super().__new__(cls, value)
        number.number_format = number_format
        return number

    def shown(self) -> str:
        sections = self.number_format.split(";")
        if not (match := _SIMPLE.fullmatch(sections[0])) or (self <= 0 and len(sections) > 1 + (self == 0)):
            raise BadRow(
                f"a cell holds {self:g} in the number format {self.number_format}: store it as text, as it is shown"
            )
        before, grouping, whole, decimals, optional, after = match.groups("")
        value = abs(Decimal(repr(float(self)))) * (100 if "%" in re.sub(r'"[^"]*"|\\.', "", before + after) else 1)
        rounded = value.quantize(Decimal(10) ** -len(decimals + optional), ROUND_HALF_UP)
        integer, _, fraction = format(rounded, ",f" if "," in grouping else "f").partition(".")
        fraction = fraction.rstrip("0").ljust(len(decimals), "0")
        digits = integer.zfill(len(whole)) + (f".{fraction}" if fraction else "")
        return f"{'-' * (self < 0)}{_literal(before)}{digits}{_literal(after)}".strip()


def with_formats(rows: Sequence[Sequence[Any]], path: str, sheet: str) -> Iterator[list[Any]]:
    """The rows of an xlsx sheet, from its first, with each number that has a format as `Formatted`."""
    import openpyxl

    with open(path, "rb") as file:
        formats = openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet]
        formats.reset_dimensions()  # some programs state them wrongly
        styled = formats.iter_rows()
        for row in rows:
            kinds = [cell.number_format or "General" for cell in next(styled, ())] + ["General"] * len(row)
            yield [
                Formatted(value, kind) if type(value) in (int, float) and kind not in ("General", "@") else value
                for value, kind in zip(row, kinds, strict=False)
            ]


def _literal(text: str) -> str:
    return re.sub(r'"([^"]*)"|\\(.)|_.|\[\$([^\]-]*)[^\]]*\]', lambda match: "".join(match.groups("")), text)
