"""Convert OpenStreetView-5M (osv5m/osv5m), reading the photos straight from the zips."""

import os
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from struct import Struct
from typing import Any

from vlm_rl.errors import BadRow, UserError

from . import command, examples
from .cells import join_key, text
from .columns import Columns
from .conversion import convert
from .examples import Example, Outcome, attempt
from .image_refs import ImageRef, ZipMember, image_file
from .progress import note
from .source import Source, open_source
from .table_files import data_rows, read_table

_FIELDS = {name: [name] for name in ("id", "country", "region", "city", "sequence")}
_COLUMNS = Columns(
    examples.geospot, {**_FIELDS, "lat": ["lat(itude)?"], "lon": ["lon(gitude)?"]}, ["id", "lat", "lon"], {}
)
_ENTRY = Struct("<HQI?I")  # shard, offset, size, deflated, CRC: five million of these must fit in memory


class _Photos:
    """Where each photo is. No column of the labels names its shard."""

    def __init__(self) -> None:
        self.shards: list[str] = []
        self.entries: dict[str, bytes] = {}

    def add_shard(self, path: str) -> None:
        shard = len(self.shards)
        self.shards.append(path)
        if os.path.isdir(path):
            self.entries |= {file.stem: _ENTRY.pack(shard, 0, 0, False, 0) for file in Path(path).glob("[!.]*.jpg")}
            return
        try:
            with zipfile.ZipFile(path) as archive:
                for info in archive.infolist():
                    key, suffix = os.path.splitext(os.path.basename(info.filename))
                    if suffix == ".jpg" and not key.startswith("."):
                        size, deflated = info.compress_size, info.compress_type == zipfile.ZIP_DEFLATED
                        self.entries[key] = _ENTRY.pack(shard, info.header_offset, size, deflated, info.CRC)
        except zipfile.BadZipFile:
            raise UserError(f"{path} is not a whole zip: download it again, or choose other --shards") from None

    def pop(self, key: str) -> ImageRef:
        shard, *member = _ENTRY.unpack(self.entries.pop(key))
        path = self.shards[shard]
        return ZipMember(path, f"{key}.jpg", *member) if path.endswith(".zip") else image_file(f"{path}/{key}.jpg")


def _shards(source: Source, split: str) -> dict[int, str]:
    """By number: the zips, or the folders that they were unpacked to."""
    names = source.glob(f"images/{split}/*")
    return {int(Path(name).stem): name for name in names if Path(name.removesuffix(".zip")).name.isdigit()}


def _read(source: Source, split: str, shards: list[str], limit: int | None) -> Iterator[Outcome]:
    photos = _Photos()
    for name in shards:
        if not limit or len(photos.entries) < limit:
            photos.add_shard(source.fetch(name))
    total = len(photos.entries)
    wanted = min(limit or total, total)
    table = read_table(source.fetch(f"{split}.csv"), _COLUMNS)
    found = {field: columns[0] for field, columns in _COLUMNS.candidates(table.header).items()}
    if not _COLUMNS.are_in(table.header):
        raise UserError(f"{table.name} lacks one of the columns id, latitude and longitude: download it again")

    def build(cells: Sequence[Any], image: ImageRef) -> Example:
        if len(cells) < len(table.header) or any(cells[len(table.header) :]):
            raise BadRow(f"there are {len(cells)} cells for {len(table.header)} columns: download the file again")
        row = {field: cells[column] for field, column in found.items()}
        example = examples.geospot({**row, "id": join_key(row["id"])}, [image])
        example.extra["sequence"] = text(row.get("sequence"))
        return example

    elsewhere = 0
    for _, where, cells in data_rows(table):
        if (key := join_key(cells[found["id"]] if len(cells) > found["id"] else "")) not in photos.entries:
            elsewhere += 1
            continue
        seen, image = total - len(photos.entries), photos.pop(key)
        if seen * wanted % total < wanted:  # evenly spread: the first rows are all of one place
            yield attempt(where, build, cells, image)
    if elsewhere:
        note(f"{table.name}: {elsewhere:,} rows have no photo in the {len(photos.shards)} shard(s) read")
    for key in photos.entries:
        yield BadRow(f"{table.name} has no row for the photo {key}.jpg: download it again; spreadsheets round the ids")


def _convert(arguments: Namespace) -> None:
    options, source = command.options_from(arguments), open_source(arguments.source)
    found = [split for split in ("train", "test") if source.exists(f"{split}.csv") and _shards(source, split)]
    if not found:
        raise UserError(f"{source.name} has no train.csv or test.csv beside images/<split>/NN.zip: check --source")
    splits = {}
    for split in command.chosen_splits(found, arguments.splits, source):
        shards = _shards(source, split)
        if missing := set(arguments.shards or ()) - shards.keys():
            raise UserError(
                f"{source.name} has no shard {min(missing):02d} of {split}: give --shards some of "
                f"{' '.join(f'{number:02d}' for number in shards)}, or choose other --splits"
            )
        chosen = [shards[number] for number in sorted(set(arguments.shards or shards))]
        splits[split] = _read(source, split, chosen, options.limit)
    convert(splits, source.name, options, ties=lambda example: [example.extra["sequence"] or example.extra["id"]])


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser("osv5m", __doc__)
    parser.add_argument("--splits", nargs="+", metavar="NAME", help="train, test (default: all that are found)")
    parser.add_argument("--shards", nargs="+", type=int, metavar="NN", help="use only these zips, of about 2.2 GB each")
    command.add_holdout_options(parser)
    arguments = parser.parse_args(argv)
    command.run(lambda: _convert(arguments))


if __name__ == "__main__":
    main()
