"""Which of a table's columns holds which field, under the names that people give them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unicodedata import normalize

from vlm_rl.data.columns import PICTURE, matching_columns
from vlm_rl.errors import UserError

from . import documents, examples

# A field's patterns are tried in turn, on names in lower case without spaces or punctuation.
_SEVERAL_IMAGES = (rf"{PICTURE}\d", f"(left|right){PICTURE}?|{PICTURE}(left|right)", "(left|right)url")
_IMAGE = (
    "image(url|s)?",
    f"{PICTURE}s?(url|uri|link|path|file|filename|name|bytes|base64)?s?",
    *_SEVERAL_IMAGES,
    "file(name|path)?|sourcefile|path|url|link",
    f"{PICTURE}id",
)
_CONVERSATION = "conversations?|messages"
_COMMON = {
    "image": _IMAGE,
    "id": ("id", "identifier|(question|problem)id", f"{PICTURE}id"),
    "category": ("category",),
    "video": ("videos?", "(video|clip)s?(url|uri|link|path|file|filename|name|bytes)?s?|frames"),
}
_QUESTION = {
    **_COMMON,
    "question": ("question|prompt|problem|statement|sentence", _CONVERSATION, "query|instruction|text"),
    "answer": (
        "answers",
        "answer",
        "groundtruth|label",
        "multiplechoiceanswer|solution|target",
        "response",
        _CONVERSATION,
    ),
    "system": ("system(prompt)?",),
    "audio": ("audios?",),
    "category": ("category", "type", "answertype", "questiontype"),
}
_CLASSIFY = {
    **_COMMON,
    "question": ("question|prompt",),
    "label": ("(label|class)name", "labels?", "class|answer|groundtruth|target", "category"),
}
_DOCUMENT = {
    **_COMMON,
    "question": ("question|prompt|problem|query|instruction", _CONVERSATION),
    "system": _QUESTION["system"],
}
_TRUTH = ("answer|groundtruth|gt|label|solution|target", "response|output", _CONVERSATION)
_DEGREES = "(dd|deg|degrees|decimal|wgs84)?"
_PLACE = {
    "country": ("country", "countryname", "countrycode|countryiso2?|iso2|cc|nation|pays|pa[ií]s"),
    "region": ("region", "regionname|región|région", "state|province|stateprovince|admin1"),
    "city": ("city", "cityname", "town|locality|citytown|ville|ciudad|stadt"),
    "lat": (f"(gps|decimal)?lat(itude?)?{_DEGREES}|breitengrad",),
    "lon": (f"(gps|decimal)?(lon|lng|long|longitude?){_DEGREES}|längengrad",),
    "coordinates": ("(gps)?(coordinates|coords)|gps(position)?|lat(lon|lng|long)",),
}


@dataclass(frozen=True)
class Columns:
    build: Callable[..., examples.Example]
    patterns: Mapping[str, Sequence[str]]
    needed: Sequence[str]  # `a|b` needs one of the two
    chosen: Mapping[str, str]  # from a field to the user's name for its column

    @property
    def shows_options(self) -> bool:
        """Geometry3K's questions are asked without their choices, and answered with the right one's text."""
        return self.build not in (examples.geospot, examples.caption, examples.geo3k, documents.extract, documents.ocr)

    def candidates(self, header: Sequence[Any]) -> dict[str, list[int]]:
        """For each field found, the columns that fit it best."""
        names = [_plain(name) for name in header]
        taken = {_plain(name) for field, name in self.chosen.items() if not field.startswith("extra_info.")}
        found = {}
        for field, name in self.chosen.items():
            exact = [column for column, given in enumerate(header) if str(given).strip() == name]
            found[field] = exact or [column for column, plain in enumerate(names) if plain == _plain(name)]
        free = ["" if name in taken else name for name in names]
        for field in self.patterns.keys() - self.chosen.keys():
            found[field] = matching_columns(free, self.patterns[field])
        return {field: found[field] for field in {**self.patterns, **self.chosen} if found[field]}

    def are_in(self, header: Sequence[Any]) -> bool:
        found = self.candidates(header).keys()
        return all(found & need.split("|") for need in self.needed)

    def locate(self, header: Sequence[Any], table: str) -> dict[str, list[int]]:
        """The column of each field. Only `image` may have several, as in `left_image` and `right_image`."""
        found = self.candidates(header)
        has = f"its columns are {', '.join(repr(name) for name in header if name)[:400] or 'not named'}"
        if missing := self.chosen.keys() - found.keys():
            raise UserError(f"{table} has no column {self.chosen[min(missing)]!r}; {has}")
        for field, columns in found.items():
            names = [_plain(header[column]) for column in columns]
            series = field == "image" and re.fullmatch("|".join(_SEVERAL_IMAGES), names[0])
            if len(columns) > 1 and not (series and len(set(names)) == len(names)):
                rivals = " and ".join(repr(header[column]) for column in columns)
                raise UserError(f"{table}: {rivals} could each be the {field}: choose with --column {field}=NAME")
            columns.sort(key=lambda column: _plain(header[column]))
        partners = [{"lat": "lon", "lon": "lat"}[field] for field in found.keys() & {"lat", "lon"}]
        for choices in (need.split("|") for need in (*self.needed, *partners)):
            if not found.keys() & choices:
                raise UserError(
                    f"{table} has no column for {' or '.join(choices)}; {has}: name it with --column {choices[0]}=NAME"
                    + ", or name a column for each field with --fields"
                    * (self.build is documents.extract and choices == ["answer"])
                )
        return found


def columns_for(
    env: str, chosen: Mapping[str, str] | None = None, extra: Sequence[str] = (), fields: Sequence[str] = ()
) -> Columns:
    """`extra` names columns to carry into `extra_info`. Their fields are `extra_info.NAME`.

    `fields` names the columns that make up the ground truth of `extract`.
    """
    seen, asked = "image|video", ("question", "answer")
    references = ("(captions|references|sentences)(raw)?", "caption", "text|description|sentence|reference|answers?")
    layouts: dict[str, tuple[Any, Mapping[str, Sequence[str]], Sequence[str]]] = {
        "geospot": (examples.geospot, {**_COMMON, **_PLACE}, ("image", "|".join(_PLACE))),
        "geo3k": (examples.geo3k, {**_QUESTION, "choices": ("choices|options",)}, (seen, *asked)),
        "vqa": (examples.vqa, _QUESTION, (seen, *asked)),
        "nlvr2": (examples.nlvr2, {**_QUESTION, "sentence_id": ("sentenceid",)}, (seen, *asked)),
        "classify": (examples.classify, _CLASSIFY, (seen, "label")),
        "caption": (
            examples.caption,
            {**_COMMON, "question": ("prompt|question", _CONVERSATION), "answer": (*references, _CONVERSATION)},
            (seen, "answer"),
        ),
        "extract": (documents.extract, {**_DOCUMENT, "answer": ("gtparse", *_TRUTH, "json|fields")}, (seen, "answer")),
        "ocr": (
            documents.ocr,
            {**_DOCUMENT, "answer": ("(ocr|gt)?text|transcript(ion)?", *_TRUTH, "sentence|words?")},
            (seen, "answer"),
        ),
    }
    if fields:
        if env != "extract":
            raise UserError(f"--fields is for --env extract, and the env is {env}: change that, or leave it out")
        if "answer" in (chosen or {}):
            raise UserError("--fields and --column answer=... both say where the ground truth is: leave one out")
        layouts[env] = documents.extract, _DOCUMENT, (seen,)
    build, patterns, needed = layouts.get(env, (partial(examples.custom, env), _QUESTION, asked))
    if unknown := (chosen or {}).keys() - patterns.keys():
        raise UserError(f"--column {min(unknown)}=...: {env} has no such field; its fields are {', '.join(patterns)}")
    more = {documents.FIELD + name: name for name in fields} | {f"extra_info.{name}": name for name in extra}
    return Columns(build, patterns, needed, {**(chosen or {}), **more})


def unlabelled_columns(chosen: Mapping[str, str], trained: Mapping[str, str], needs_question: bool) -> Columns:
    """For `vlm_rl.predict`. `trained` has the names of fields in the training data, which are tried first.

    Unless a question is needed, a column such as `text` is not taken for one, since it may be the answer.
    """
    usual = {**_DOCUMENT, "question": (_QUESTION if needs_question else _DOCUMENT)["question"]}
    patterns = {
        field: (*[re.escape(_plain(trained.get(field)))] * bool(trained.get(field)), *usual[field])
        for field in ("image", "video", "question", "system", "id")
    }
    if unknown := chosen.keys() - patterns.keys():
        raise UserError(f"--column {min(unknown)}=...: there is no such field; the fields are {', '.join(patterns)}")
    return Columns(examples.vqa, patterns, ("image|video|question",), chosen)


def _plain(name: Any) -> str:
    """`Latitude (°N)` becomes `latitude`."""
    return re.sub(r"(?<=.)[(\[].*|[\W_]", "", normalize("NFKC", str(name or "")[:200]).casefold())
