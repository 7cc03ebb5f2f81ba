"""Writes a table a row at a time, in the format that its name says. No text becomes a spreadsheet's formula."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

Write = Callable[[Sequence[Any]], object]  # a row's cells, in the order of the columns

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]\d+(\.\d+)?\s*")
_ROW_GROUP = 1024


@contextmanager
def _csv(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

    with path.open("w", 1, "utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(inert, columns))
        yield lambda cells: writer.writerow(map(inert, cells))


@contextmanager
def _json_lines(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    with path.open("w", 1, "utf-8") as file:
        yield lambda cells: file.write(json.dumps(dict(zip(columns, cells, strict=True))) + "\n")


@contextmanager
def _parquet(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    """Every column is text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema, rows = pa.schema(dict.fromkeys(columns, pa.string())), list[dict[str, Any]]()

    def flush() -> None:
        writer.write_table(pa.Table.from_pylist(rows, schema))
        rows.clear()

    def write(cells: Sequence[Any]) -> None:
        rows.append(dict(zip(columns, cells, strict=True)))
        if len(rows) == _ROW_GROUP:
            flush()

    with pq.ParquetWriter(path, schema) as writer:
        try:
            yield write
        finally:
            flush()


@contextmanager
def _workbook(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    """Unlike a CSV file, it also keeps `007` and `3/4` from becoming a number and a date."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    sheet = (book := Workbook(write_only=True)).create_sheet()

    def typed(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"
        return cell

    path.touch()
    sheet.append(list(map(typed, columns)))
    try:
        yield lambda cells: sheet.append(list(map(typed, cells)))
    finally:
        book.save(path)


WRITERS: dict[str, Callable[[Path, Sequence[str]], AbstractContextManager[Write]]] = {
    ".csv": _csv,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
