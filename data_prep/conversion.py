"""The steps that all converters share: check every row, write the parts, then publish the splits together."""

import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from filelock import FileLock

from vlm_rl.errors import BadRow, UserError

from .examples import Example, Outcome
from .holdout import hold_out
from .image_refs import identity
from .output import Output
from .parts import Part, PartWriter, batches
from .progress import note, progress_bar

Rows = Iterable[Example | None]  # None keeps a bad row's place
Ties = Callable[[Example], list[str]]

_BAD_ROWS = "bad_rows.txt"
_PROBLEMS_SHOWN = 20
_ENOUGH_BROKEN_IMAGES = 200  # more likely a dead server than bad luck


@dataclass(frozen=True)
class Options:
    out: str | Path
    limit: int | None = None
    keep_paths: bool = False
    skip_bad_rows: bool = False
    overwrite: bool = False
    val_fraction: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UserError(f"--limit is {self.limit}: make it 1 or more")
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UserError(f"--val-fraction is {self.val_fraction}: give a share below 1, such as 0.1")
        if self.seed and not self.val_fraction:
            raise UserError("--seed chooses the validation rows: add --val-fraction, or leave it out")


def photos_of(example: Example) -> list[str]:
    clips = [" ".join(map(identity, video if isinstance(video, list) else [video])) for video in example.videos or ()]
    return [*map(identity, example.images), *clips] or [example.prompt]


def convert(
    splits: Mapping[str, Iterable[Outcome]],
    origin: str,
    options: Options,
    ties: Ties = photos_of,
    other_name: str = "",
) -> dict[str, Path]:
    """Write each split that has rows, and return the paths. `origin` names the source in the manifest.

    Rows that share one of their `ties` are held out together. `other_name` is the converter's own way around a clash.
    """
    if options.val_fraction and ("train" not in splits or "val" in splits):
        raise UserError(f"--val-fraction makes val from train, but the splits are {list(splits)}: leave it out")
    for split in splits:
        if not re.fullmatch(r"\w[\w.-]*", split):
            raise UserError(f"{split!r} cannot name a split: use letters, digits, - and _")
    folder = Path(os.path.abspath(Path(options.out).expanduser()))
    if folder.is_file():
        raise UserError(f"--out {folder} is a file: name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"), ExitStack() as stack:
        output = Output(folder, origin)
        if not options.overwrite:
            output.protect([*splits, "val"] if options.val_fraction else splits, other_name)

        checked = {split: _Checked(stack.enter_context(TemporaryFile(dir=folder))) for split in splits}
        for split, outcomes in splits.items():
            checked[split].take(split, islice(outcomes, options.limit))
        problems = {split: rows.problems for split, rows in checked.items()}
        _refuse(problems, folder, options)
        if not any(rows.count for rows in checked.values()):
            raise UserError(f"{origin} has no rows to convert")

        dealt = _deal(checked, options, ties)
        parts = {split: _write(split, rows, total, output, options) for split, (rows, total) in dealt.items()}
        for split, written in parts.items():
            problems.setdefault(split, []).extend(problem for part in written for problem in part.problems)
        _refuse(problems, folder, options)
        _publish(parts, problems, output, options)
    return {split: output.path(split) for split in parts}


class _Checked:
    """A split's examples, with None for a bad row. They wait in a nameless file that only this process can reach."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.count = file, 0
        self.problems: list[str] = []

    def take(self, split: str, outcomes: Iterable[Outcome]) -> None:
        with progress_bar(f"checking {split}") as bar:
            for outcome in outcomes:
                if isinstance(outcome, BadRow):
                    self.problems.append(str(outcome))
                pickle.dump(None if isinstance(outcome, BadRow) else outcome, self.file)
                self.count += 1
                bar.update()

    def __iter__(self) -> Iterator[Example | None]:
        self.file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self.file)


def _deal(checked: Mapping[str, _Checked], options: Options, ties: Ties) -> dict[str, tuple[Rows, int]]:
    """The rows of each split to write, after the holdout, and how many of them are good."""
    dealt: dict[str, tuple[Rows, int]] = {}
    for split, rows in checked.items():
        if rows.count:
            dealt[split] = rows, rows.count - len(rows.problems)
        else:
            note(f"{split} has no rows, so it is not written")
    train, total = dealt.get("train", ((), 0))
    if options.val_fraction and total:
        held = hold_out(train, options.val_fraction, options.seed, ties)
        dealt["train"] = compress(train, (not is_held for is_held in held)), total - sum(held)
        dealt["val"] = compress(train, held), sum(held)
    return dealt


def _write(split: str, examples: Rows, total: int, output: Output, options: Options) -> list[Part]:
    extract_to = output.folder / "extracted" if options.keep_paths else None
    writer = PartWriter(split, output.workspace(split), extract_to, options.skip_bad_rows)
    parts: list[Part] = []
    broken = 0
    with progress_bar(f"writing {split}", total) as bar:
        for batch in batches(examples):
            parts.append(writer.write(batch, bar.update))
            if broken := broken + len(parts[-1].problems):
                bar.set_postfix(broken=broken, refresh=False)
            if broken >= _ENOUGH_BROKEN_IMAGES and not options.skip_bad_rows:
                break
    return parts


def _publish(parts: dict[str, list[Part]], problems: dict[str, list[str]], output: Output, options: Options) -> None:
    """Every split is put together before any takes its final name."""
    for split, written in parts.items():
        if not any(part.rows for part in written):
            raise UserError(f"every row of {split} is bad, so nothing is written. The first: {problems[split][0]}")
    whole = {split: output.assemble(split, [p.path for p in written if p.rows]) for split, written in parts.items()}
    if "train" in parts and "val" not in parts:
        output.drop_stale_holdout()
    for split, written in parts.items():
        held_out = bool(options.val_fraction) and split == "val"
        output.publish(split, whole[split], sum(part.rows for part in written), problems[split], held_out)
    (output.folder / _BAD_ROWS).unlink(missing_ok=True)


def _refuse(by_split: Mapping[str, list[str]], folder: Path, options: Options) -> None:
    problems = [problem for split in by_split.values() for problem in split]
    if problems and not options.skip_bad_rows:
        shown = problems[:_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            listing = folder / _BAD_ROWS
            listing.write_text("\n".join(problems) + "\n", encoding="utf-8", errors="backslashreplace")
            shown.append(f"... all are named in {listing}")
        heading = f"{len(problems):,} bad row(s). Fix them, or leave them out with --skip-bad-rows:"
        raise UserError("\n  ".join([heading, *shown]))
