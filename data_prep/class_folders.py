"""A folder of class folders, as torchvision's ImageFolder reads it: `cat/1.jpg`, or `train/cat/1.jpg`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import PurePosixPath

from vlm_rl.errors import BadRow, UserError

from . import examples
from .examples import Example, Outcome, attempt
from .image_refs import image_file
from .progress import note
from .source import Source

_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?|dev", re.IGNORECASE)


def read_class_folders(source: Source, names: Sequence[str]) -> dict[str, Iterator[Outcome]]:
    """Each split's photos. The classes take turns, so that `--limit` gets some of each."""
    paths = [PurePosixPath(name).parts for name in names]
    # A class may be called "train", but then it holds photos, not folders.
    splits = {parts[0] for parts in paths if len(parts) > 2 and _SPLIT.fullmatch(parts[0])}
    by_split: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, parts in zip(names, paths, strict=True):
        if not splits:
            by_split["train"][parts[0] if len(parts) > 1 else None].append(name)
        elif _SPLIT.fullmatch(parts[0]):
            by_split[parts[0].lower().removesuffix("ing")][parts[1] if len(parts) > 2 else None].append(name)
        else:
            by_split["train"][None].append(name)
    labels = {label for classes in by_split.values() for label in classes} - {None}
    if len(labels) < 2:
        raise UserError(
            f"{source.name} has no table of image and label, and {len(labels)} class folder(s): "
            "give --source a table, or the folder that holds one folder of photos for each label"
        )
    note(f"{source.name}: reading {len(names):,} photos of {len(labels):,} classes")
    return {split: _read(source, classes) for split, classes in by_split.items()}


def _read(source: Source, classes: dict[str | None, list[str]]) -> Iterator[Outcome]:
    in_turns = chain.from_iterable(zip_longest(*([(name, label) for name in own] for label, own in classes.items())))
    for number, (name, label) in enumerate(filter(None, in_turns)):
        yield attempt(f"{source.name}/{name}, row {number}", _example, source, name, label)


def _example(source: Source, name: str, label: str | None) -> Example:
    if label is None:
        raise BadRow("the photo is in no class's folder: move it into one")
    return examples.classify({"id": name, "label": label}, [image_file(source.fetch(name))])
