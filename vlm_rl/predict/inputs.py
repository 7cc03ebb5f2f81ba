"""The rows of a folder or a table, as the converters read them. No image is loaded here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from vlm_rl.data.conversations import is_conversation, text_in
from vlm_rl.data.references import is_inline, unwrap
from vlm_rl.data_prep.cells import is_blank, items, shown_text
from vlm_rl.data_prep.columns import unlabelled_columns
from vlm_rl.data_prep.exif import photo_names
from vlm_rl.data_prep.image_refs import ImageFinder, image_file
from vlm_rl.data_prep.source import Source
from vlm_rl.data_prep.table_files import data_rows, read_table
from vlm_rl.errors import BadRow, UserError
from vlm_rl.predict.options import Options

_VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v")


class Content(NamedTuple):
    images: Sequence[Any] = ()  # as `ImageFinder` gives them
    videos: Sequence[Any] = ()
    question: Any = None  # a text or a conversation
    system: str | None = None
    others: Mapping[str, Any] = {}  # the remaining cells, for a template or an env


class Input(NamedTuple):
    where: str  # for messages
    shown: list[str | None]  # the cells that lead its row of the output
    content: Content | BadRow


class Folder:
    """Every photo in and below a folder. One that has no photo gives its videos."""

    shown_columns, other_columns = ("image",), ()
    has_questions = has_system = has_conversations = False

    def __init__(self, options: Options) -> None:
        self._source = source = Source(options.source)
        for name in ("images", "column", "encoding", "sheet"):
            if getattr(options, name):
                raise UserError(f"--{name} is for a table, and {source.name} is not one: leave it out")
        everything, photos = source.glob("**/*") if not source.file else [], _photos(source)
        self._names = photos or [name for name in source.glob("**/*") if name.lower().endswith(_VIDEO_SUFFIXES)]
        self.has_videos = not photos
        if not self._names:
            raise UserError(f"{source.name} holds no photo or video: unzip any archives, or give --source a table")
        others = sorted(set(everything) - set(self._names))
        self.description = f"{len(self._names):,} {'photos' if photos else 'videos'} in {source.name}"
        self.description += f"; not reading {len(others):,} other file(s), such as {others[0]}" if others else ""

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Input]:
        for name in self._names:
            try:
                files = [image_file(self._source.fetch(name))]
            except OSError as error:
                yield Input(name, [name], BadRow(f"the file cannot be read ({error.strerror}): restore it"))
            else:
                yield Input(name, [name], Content(videos=files) if self.has_videos else Content(files))


class Table:
    """`trained` has the training data's names for the fields. It is read once here, so that a fault shows early."""

    def __init__(self, options: Options, trained: Mapping[str, str], needs_question: bool, shows_row: bool) -> None:
        self._options, self._finder = options, ImageFinder(Source(options.source), options.images)
        self._columns = unlabelled_columns(dict(options.column or ()), trained, needs_question)
        if not shows_row:  # an agent's program may read any columns
            self._columns = replace(self._columns, needed=())
        table = self._read()
        self._found = found = self._columns.locate(table.header, table.name)
        if options.prompt and "question" in dict(options.column or ()):
            raise UserError("--prompt and --column question=... both give the question: leave one out")
        if shows_row and not found.keys() & {"image", "video"} and (options.prompt or not needs_question):
            raise UserError(f"{table.name} has no column of images: name it with --column image=NAME")
        self._header = [str(name).strip() if name else "" for name in table.header]
        asked = found.pop("question", []) if options.prompt else []
        used = {place for field in found.keys() - {"id"} for place in found[field]} | set(asked)
        self._others = {name: place for place, name in enumerate(self._header) if name and place not in used}
        self.other_columns = list(self._others)
        self.has_videos, self.has_questions, self.has_system = (key in found for key in ("video", "question", "system"))
        self.shown_columns = ["image", *(field for field in ("id", "question") if field in found)]
        self._count, self.has_conversations = 0, False
        for _, _, cells in data_rows(table):
            self._count += 1
            self.has_conversations |= any(
                is_conversation(one) for at in found.get("question", ()) for one in cells[at : at + 1]
            )
        if not self._count:
            raise UserError(f"{table.name} has no rows below its header: add some")
        read = ", ".join(f"{field}={self._header[place]}" for field in found for place in found[field])
        self.description = f"{self._count:,} rows of {table.name}, reading {read or 'all columns'}"
        self.description += "".join(f"; --prompt is asked in place of {self._header[place]}" for place in asked)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Input]:
        for number, where, cells in data_rows(self._read()):
            cells = [*cells, *[None] * (len(self._header) - len(cells))]
            row = {field: [cells[place] for place in places] for field, places in self._found.items()}
            media = [one for field in ("image", "video") for cell in row.get(field, ()) for one in items(cell)]
            shown: list[str | None] = ["; ".join(filter(None, map(_name_of, media))) or f"row {number}"]
            shown += [_as_shown(row[field][0]) for field in self.shown_columns[1:]]
            try:
                yield Input(where, shown, self._content(row, cells, bool(media)))
            except BadRow as error:
                yield Input(where, shown, error)

    def _read(self) -> Any:
        options = self._options
        try:
            return read_table(str(options.source), self._columns, options.encoding, options.sheet)
        except OSError as error:
            raise UserError(f"--source {options.source} cannot be read: {error.strerror}") from None

    def _content(self, row: Mapping[str, list[Any]], cells: Sequence[Any], has_media: bool) -> Content:
        if not all(map(is_blank, cells[len(self._header) :])):
            raise BadRow(f"it has more cells than the {len(self._header)} columns: quote those that hold the separator")
        [question], [system], [video] = (row.get(field, [None]) for field in ("question", "system", "video"))
        is_missing = any(map(is_blank, row.get("image", ()))) and (len(row["image"]) > 1 or not has_media)
        if is_missing and not is_conversation(question):
            raise BadRow("its image is missing: fill it in")
        return Content(
            [self._finder.in_cell(one) for cell in row.get("image", ()) for one in items(cell)],
            self._finder.videos_in(video),
            question if is_conversation(question) else shown_text(question),
            shown_text(system),
            {name: _as_read(cells[place]) for name, place in self._others.items()},
        )


def open_inputs(options: Options, trained: Mapping[str, str], needs_question: bool, shows_row: bool) -> Folder | Table:
    source = Source(options.source)
    is_folder = not source.file or source.file.lower().endswith(_VIDEO_SUFFIXES) or _photos(source)
    return Folder(options) if is_folder else Table(options, trained, needs_question, shows_row)


def _photos(source: Source) -> list[str]:
    return photo_names(source, without_exif=True)


def _name_of(cell: Any) -> str | None:
    """An embedded image may still know its file's name."""
    name = cell.get("path") or unwrap(cell) if isinstance(cell, Mapping) else cell
    return name.strip() if isinstance(name, str) and not is_inline(name.strip()) else None


def _as_read(cell: Any) -> Any:
    """Text is cleaned, and a workbook's number is what the workbook shows."""
    with suppress(BadRow):
        if isinstance(cell, str) or (isinstance(cell, float) and (cell.is_integer() or type(cell) is not float)):
            return shown_text(cell) or ""
    return cell


def _as_shown(cell: Any) -> str | None:
    if isinstance(cell, list) and is_conversation(cell):
        asked = [turn for turn in cell if turn.get("role", turn.get("from")) in ("user", "human")]
        return "".join(text_in(turn.get("content", turn.get("value"))) for turn in asked[-1:])
    return None if is_blank(cell) else str(_as_read(cell))
