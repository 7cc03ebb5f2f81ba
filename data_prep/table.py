"""Convert your own table (CSV, TSV, xlsx, JSON, JSON Lines, parquet), or a folder of photos."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_rl.errors import UserError

from . import command, documents
from .class_folders import read_class_folders
from .columns import columns_for
from .conversion import Options, convert, photos_of
from .examples import Example, Outcome
from .exif import photo_names, read_photos
from .flat import FlatSet
from .image_refs import ImageFinder
from .progress import note
from .source import Source, open_source
from .table_files import Table

if TYPE_CHECKING:
    from pandas import DataFrame


def convert_table(
    source: "str | Path | DataFrame",
    out: str | Path,
    *,
    env: str = "geospot",
    split: str | None = None,
    images: str | Path | None = None,
    column: Mapping[str, str] | None = None,
    extra: Sequence[str] = (),
    fields: Sequence[str] = (),
    group_by: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    subset: str | None = None,
    **options: Any,
) -> dict[str, Path]:
    """Write `out/<split>.parquet` and return the path of each split. The keywords are the command's options.

    A DataFrame's image paths start from `images`, or else from the working folder.
    """
    settings = Options(out, **options)
    if group_by and not settings.val_fraction:
        raise UserError("--group-by keeps rows together for --val-fraction: add that, or leave it out")
    extra = [*extra, group_by] if group_by else extra
    if taken := {"index", "split", "choices"}.intersection(extra):
        raise UserError(f"extra_info.{min(taken)} is the converter's own: rename the column {min(taken)!r}")
    files = open_source(source) if isinstance(source, str | Path) else Source(Path.cwd())
    columns = columns_for(env, dict(column or {}), extra, fields)
    flat = FlatSet(files, columns, ImageFinder(files, images), encoding, sheet)

    is_frame = not isinstance(source, str | Path)
    if is_frame and (encoding or sheet or subset):
        raise UserError("encoding, sheet and subset are for files: leave them out for a DataFrame")
    origin = _frame_name(source) if is_frame else "/".join(filter(None, [files.name, subset, sheet]))

    def read() -> Mapping[str, Iterator[Outcome]]:
        if not isinstance(source, str | Path):
            return {"train": flat.read_table(Table("the DataFrame", list(source.columns), _frame_rows(source)))}
        return flat.splits(subset) or _read_folder(flat, env, has_table_options=bool(images or columns.chosen or sheet))

    splits = read()
    if env == "extract":
        # The source is read a second time, but only if a row has no question.
        form = cache(lambda: documents.form_of(row for rows in read().values() for row in islice(rows, settings.limit)))
        splits = {name: documents.with_form(rows, form) for name, rows in splits.items()}
    elif env == "ocr":
        splits = {name: documents.count_empty(rows) for name, rows in splits.items()}
    if split:
        if len(splits) > 1:
            raise UserError(f"{files.name} has the splits {list(splits)}: leave out --split, or name one table")
        splits = {split: next(iter(splits.values()))}

    def ties(example: Example) -> list[str]:
        return photos_of(example) + ([f"group {group}"] if group_by and (group := example.extra[group_by]) else [])

    return convert(splits, origin, settings, ties, other_name="give this table another name, as with --split val; ")


def _read_folder(flat: FlatSet, env: str, has_table_options: bool) -> Mapping[str, Iterator[Outcome]]:
    """Images with no table. Their labels are in their EXIF data, their folders' names, or files beside them."""
    files, has_label_files = flat.source, env in ("extract", "ocr")
    is_readable = (has_label_files or (env in ("geospot", "classify") and not flat.encoding)) and not has_table_options
    names = photo_names(files, env != "geospot") if is_readable else []
    if names and env == "classify":
        return read_class_folders(files, names)
    if names and env == "geospot":
        note(f"{files.name}: reading the EXIF positions of {len(names):,} photos")
        return {"train": read_photos(files, names)}
    if splits := documents.read_label_files(files, names, env, flat.encoding):
        return splits
    raise UserError(f"{files.name} has no table with the columns of {env}: give --source the table itself")


def _frame_rows(frame: "DataFrame") -> Iterator[tuple[None, list[Any]]]:
    for cells, gaps in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        plain = (cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells)
        yield None, [None if gap else cell for cell, gap in zip(plain, gaps, strict=True)]


def _frame_name(frame: "DataFrame") -> str:
    """A frame has no path, so it is known by its content."""
    content = hashlib.blake2b(digest_size=6)
    for _, cells in _frame_rows(frame):
        content.update(ascii(cells).encode())
    return f"DataFrame {content.hexdigest()}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser("table", __doc__)
    add = parser.add_argument
    add(
        "--env",
        default="geospot",
        help="geospot (default), classify, vqa, geo3k, nlvr2, caption, extract, ocr, or the name of your own",
    )
    add("--split", metavar="NAME", help="write NAME.parquet (default: train)")
    command.add_table_options(parser)
    add("--extra", nargs="+", default=(), metavar="COLUMN", help="carry these columns into extra_info, as text")
    add("--fields", nargs="+", default=(), metavar="COLUMN", help="for extract: the columns that each hold one field")
    command.add_holdout_options(parser)
    add("--group-by", metavar="COLUMN", help="hold out together the rows that agree in this column")
    arguments = parser.parse_args(argv)
    command.run(lambda: convert_table(**vars(arguments)))


if __name__ == "__main__":
    main()
