"""What a converter tells the user while it works."""

import sys

from tqdm import tqdm


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(title: str, total: int | None = None, disable: bool = False) -> tqdm:
    return tqdm(desc=title, total=total, unit=" rows", mininterval=0.2 if sys.stderr.isatty() else 10, disable=disable)
