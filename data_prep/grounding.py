"""Convert images with boxes, from COCO's JSON or Pascal VOC's XML."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from vlm_rl.envs.grounding.objects import Located, is_number, true_box
from vlm_rl.errors import BadRow, UserError

from . import command
from .cells import join_key, text
from .conversion import convert
from .examples import Example, Outcome
from .image_refs import ImageFinder, ImageRef
from .progress import note
from .source import Source, open_source
from .text_files import json_items

_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:id(?:ation)?)?(?![a-z])")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "conversion.json")
_EXTENSIONS = (".jpg", ".jpeg", ".png", ".JPG")


class Picture(NamedTuple):
    where: str
    id: str
    image: ImageRef
    size: str | None  # that the boxes were drawn on
    objects: list[Located]


Pictures = dict[str, list[Picture | BadRow]]  # by split


def read_coco(source: Source, finder: ImageFinder) -> tuple[Pictures, list[str]]:
    splits: Pictures = {}
    labels: dict[str, None] = {}
    for name in source.glob("**/*.[jJ][sS][oO][nN]"):
        if PurePosixPath(name).name.startswith(_OTHER_TASKS) and not source.file:
            continue
        path = source.fetch(name)
        if not (names := {join_key(one.get("id")): text(one.get("name")) for one in json_items(path, "categories")}):
            continue
        if (split := _split_of(name)) in splits:
            raise UserError(f"{source.name} has several files for {split}: give --source one of them, such as {name}")
        labels |= dict.fromkeys(filter(None, names.values()))
        splits[split] = list(_coco_pictures(path, name, names, finder))
    return splits, list(labels)


def _coco_pictures(path: str, name: str, labels: dict[Any, Any], finder: ImageFinder) -> Iterator[Picture | BadRow]:
    marked, crowds = defaultdict(list), 0
    for one in json_items(path, "annotations"):
        crowds += bool(one.get("iscrowd"))
        if not one.get("iscrowd"):
            marked[join_key(one.get("image_id"))].append((one.get("category_id"), one.get("bbox")))
    if crowds:
        note(f"{name}: {crowds:,} crowd regions are left out, since they mark no single object")

    def located(category: Any, box: Any) -> Located:
        if labels.get(join_key(category)) is None:
            raise BadRow(f"the category {category} has no name: list it under `categories`")
        with suppress(ValueError, TypeError):  # some tools write numbers as text
            box = [float(one) if isinstance(one, str) else one for one in box]
        if not (isinstance(box, list) and len(box) == 4 and all(map(is_number, box))):
            raise BadRow(f"a bbox is {box!r:.60}: give x, y, width and height")
        return true_box(labels[join_key(category)], [*box[:2], round(box[0] + box[2], 6), round(box[1] + box[3], 6)])

    file = PurePosixPath(name)
    photos = file.stem.rpartition("_")[2]  # as in instances_val2017.json
    folders = [file.parent / up / own for up in (".", "..") for own in (".", photos, "images", f"images/{photos}")]
    for number, photo in enumerate(json_items(path, "images")):
        where, boxes = f"{path}, image {number}", marked.pop(join_key(photo.get("id")), [])
        try:
            if not isinstance(file_name := photo.get("file_name"), str):
                raise BadRow("it has no file_name: give one")
            file_name = file_name.replace("\\", "/")
            image = finder.named(*(str(folder / file_name) for folder in folders), file_name)
            size = _size(photo.get("width"), photo.get("height"))
            yield Picture(where, str(photo.get("id")), image, size, [located(*box) for box in boxes])
        except BadRow as error:
            yield BadRow(f"{where}: {error}")
    for key in marked:
        yield BadRow(f"{path}: the image {key} has boxes, but is not listed under `images`")


def read_voc(source: Source, finder: ImageFinder) -> tuple[Pictures, list[str]]:
    files = source.glob("**/*.[xX][mM][lL]")
    listed: dict[str, str] = {}
    for name in source.glob("**/ImageSets/Main/*.txt"):
        if (split := PurePosixPath(name).stem) in ("train", "val", "test"):
            stems = Path(source.fetch(name)).read_text("utf-8-sig", errors="replace").splitlines()
            listed |= {
                f"{name.rpartition('ImageSets')[0]}Annotations/{stem.strip()}.xml": split
                for stem in stems
                if stem.strip()
            }
    if listed and (unlisted := len(set(files) - set(listed))):
        note(f"{unlisted:,} XML files are in none of the lists train, val and test of ImageSets/Main, and are left out")
    splits: Pictures = defaultdict(list)
    for name, split in (listed or {name: _split_of(str(PurePosixPath(name).parent)) for name in files}).items():
        where = f"{source.folder}/{name}"
        try:
            if not source.exists(name):
                raise BadRow("ImageSets lists it, but there is no such file: add it, or remove it from the list")
            splits[split].append(_voc_picture(source.fetch(name), PurePosixPath(name), where, finder))
        except BadRow as error:
            splits[split].append(BadRow(f"{where}: {error}"))
    pictures = (one for one in chain(*splits.values()) if isinstance(one, Picture))
    return dict(splits), sorted({label for picture in pictures for label, _ in picture.objects})


def _voc_picture(path: str, file: PurePosixPath, where: str, finder: ImageFinder) -> Picture:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadRow(f"it is not XML that can be read ({error}): fix it, and save it as UTF-8") from None
    if root.tag != "annotation":
        raise BadRow(f"its root is <{root.tag}>, and Pascal VOC's is <annotation>: move the file away")
    objects = []
    for one in root.findall("object"):
        if not (label := (one.findtext("name") or "").strip()):
            raise BadRow("an object has no <name>: give one")
        edges = [one.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
        try:
            box = [float(edge or "") for edge in edges]
        except ValueError:
            raise BadRow(f"the <bndbox> of {label!r} is {edges}: give xmin, ymin, xmax and ymax as numbers") from None
        objects.append(true_box(label, box))
    # The XML's own name comes first: renaming files leaves <filename> behind.
    stated = PurePosixPath((root.findtext("filename") or "").strip().replace("\\", "/")).name
    names = [*(file.stem + extension for extension in _EXTENSIONS), *filter(None, [stated])]
    folders = [file.parent / folder for folder in ("../JPEGImages", ".", "../images")]
    image = finder.named(*(str(folder / name) for name in names for folder in folders), *names)
    return Picture(where, file.stem, image, _size(root.findtext("size/width"), root.findtext("size/height")), objects)


def _split_of(name: str) -> str:
    return next(reversed(_SPLIT.findall(name.lower())), "train")


def _size(width: Any, height: Any) -> str | None:
    sides = [join_key(side) for side in (width, height)]
    return "x".join(sides) if all(side.isdecimal() and int(side) for side in sides) else None


def _examples(pictures: Iterable[Picture | BadRow], labels: Sequence[str], per_label: bool) -> Iterator[Outcome]:
    for picture in pictures:
        if isinstance(picture, BadRow):
            yield picture
            continue
        present = list(dict.fromkeys(label for label, _ in picture.objects))
        for wanted in [[label] for label in present] if per_label and present else [labels]:
            objects = [{"label": label, "box": box} for label, box in picture.objects if label in wanted]
            yield Example(
                "grounding",
                f"Find each of these in the image: {', '.join(wanted)}.",
                [picture.image],
                json.dumps(objects, ensure_ascii=False),
                wanted[0] if len(wanted) == 1 else "all labels",
                {"id": picture.id, "image_size": picture.size},
                picture.where,
            )


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser("grounding", __doc__)
    parser.add_argument("--images", metavar="DIR", help="the folder or URL of the images (default: near the labels)")
    parser.add_argument("--splits", nargs="+", metavar="NAME", help="convert only these (default: all that are found)")
    parser.add_argument("--per-label", action="store_true", help="a row for each label in an image, not one for all")
    command.add_holdout_options(parser)
    arguments = parser.parse_args(argv)

    def job() -> None:
        options, source = command.options_from(arguments), open_source(arguments.source)
        finder = ImageFinder(source, arguments.images)
        splits, labels = found if (found := read_coco(source, finder))[0] else read_voc(source, finder)
        if not splits:
            raise UserError(
                f"{source.name} has neither COCO's JSON, with `categories`, nor VOC's XML: unzip any archives"
            )
        chosen = command.chosen_splits(splits, arguments.splits, source)
        convert(
            {split: _examples(splits[split], labels, arguments.per_label) for split in chosen}, source.name, options
        )

    command.run(job)


if __name__ == "__main__":
    main()
