"""The command line that the converters share."""

import codecs
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields

from vlm_rl.errors import UserError, exit_on_user_error

from .columns import columns_for
from .conversion import Options, convert
from .examples import Outcome
from .flat import FlatSet
from .image_refs import ImageFinder
from .progress import note
from .source import Source, open_source

Splits = Mapping[str, Iterable[Outcome]]


def new_parser(name: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m vlm_rl.data_prep.{name}", description=description)
    add = parser.add_argument
    add("--source", required=True, metavar="PATH_OR_HUB_ID")
    add("--out", required=True, metavar="DIR", help="where to write <split>.parquet")
    add("--limit", type=int, metavar="N", help="read only N rows of each split")
    add("--keep-paths", action="store_true", help="store the images' paths and URLs instead of their bytes")
    add("--skip-bad-rows", action="store_true", help="leave out bad rows and broken images, and list them")
    add("--overwrite", action="store_true", help="replace output that was made from another source")
    return parser


def add_table_options(parser: ArgumentParser, with_subset: bool = True) -> None:
    add = parser.add_argument
    add("--images", metavar="DIR", help="the folder or URL that image paths start from (default: beside the table)")
    add("--column", type=_pair, action="append", metavar="FIELD=NAME", help="the column that holds a field")
    add("--encoding", type=_encoding, help="of a text table (default: UTF-8, or what its byte-order mark says)")
    add("--sheet", help="of a workbook (default: the one with a table)")
    if with_subset:
        add("--subset", metavar="FOLDER", help="the folder to read, where the source has several sets of tables")


def add_holdout_options(parser: ArgumentParser) -> None:
    parser.add_argument("--val-fraction", type=float, metavar="SHARE", help="move this share of train to val.parquet")
    parser.add_argument("--seed", type=int, default=0, help="of that choice")


def options_from(arguments: Namespace) -> Options:
    return Options(
        **{field.name: getattr(arguments, field.name) for field in fields(Options) if field.name in arguments}
    )


def run(job: Callable[[], object]) -> None:
    with exit_on_user_error():
        try:
            job()
        except OSError as error:
            raise UserError(f"{error}: fix that, and run the same command to resume") from error
        except KeyboardInterrupt:
            note("Interrupted. Run the same command to resume.")
            raise SystemExit(130) from None


def chosen_splits(found: Iterable[str], wanted: Sequence[str] | None, source: Source) -> list[str]:
    if missing := set(wanted or ()) - set(found := list(found)):
        raise UserError(f"{source.name} has no split {min(missing)}: give --splits some of {', '.join(found)}")
    return [split for split in found if not wanted or split in wanted]


def convert_data_set(
    parser: ArgumentParser,
    argv: Sequence[str] | None,
    env: str,
    official: Callable[[Source, ImageFinder], Splits],
    layout: str,
) -> None:
    """Convert a source in its `official` layout or, if that finds no splits, as flat tables."""
    add_table_options(parser)
    parser.add_argument("--splits", nargs="+", metavar="NAME", help="convert only these (default: all that are found)")
    arguments = parser.parse_args(argv)

    def job() -> None:
        options, source = options_from(arguments), open_source(arguments.source)
        finder = ImageFinder(source, arguments.images)
        if splits := official(source, finder):
            for option in ("column", "encoding", "sheet", "subset"):
                if getattr(arguments, option):
                    raise UserError(f"{source.name} is in the official layout, not a table: leave out --{option}")
        else:
            columns = columns_for(env, dict(arguments.column or ()))
            splits = FlatSet(source, columns, finder, arguments.encoding, arguments.sheet).splits(arguments.subset)
        if not splits:
            raise UserError(
                f"{source.name} has neither {layout} nor a table with the columns of {env}: "
                "unzip any archives, or give --source the table itself"
            )
        origin = "/".join(filter(None, [source.name, arguments.subset, arguments.sheet]))
        convert({split: splits[split] for split in chosen_splits(splits, arguments.splits, source)}, origin, options)

    run(job)


def _pair(text: str) -> tuple[str, str]:
    field, _, name = text.partition("=")
    if not name:
        raise ArgumentTypeError(f"{text!r} is not FIELD=NAME, such as image=photo_link")
    return field, name


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is not known: try utf-8, cp1252 or shift_jis") from None
