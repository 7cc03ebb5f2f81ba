"""Which of a file's columns are the prompt, the images and the label, in verl's layout or another trainer's."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from PIL.Image import Image

from vlm_rl.data.columns import PICTURE, matching_columns
from vlm_rl.data.conversations import Turns, as_turns, is_conversation, split_answer, text_in, with_text
from vlm_rl.data.foreign import refuse_image_options, refuse_markup, refuse_placeholders, refuse_tool_schemas
from vlm_rl.data.options import option_columns, unlisted_options
from vlm_rl.data.prompts import build_messages, escape
from vlm_rl.data.references import is_inline
from vlm_rl.data.template import PromptTemplate, as_text
from vlm_rl.errors import BadRow, UserError
from vlm_rl.settings import DataSettings
from vlm_rl.types import Row, Video

VERL_LABEL = "reward_model.ground_truth"
VERL_COLUMNS = ("data_source", "prompt", "images", "ability", "reward_model", "extra_info")

# The usual names of each column. A stored run is read by them again, so they are narrower than the converters'.
_STORED_AS = "(_?(url|path|file|bytes)s?)?"
_PROMPTS = ["problem|question|messages|conversations|query"]
_ANSWERS = ["answers?|solution|ground_truth|label|target"]
_IMAGES = ["images", "image", f"{PICTURE}s?{_STORED_AS}"]
_VIDEOS = ["videos", "video", f"videos?{_STORED_AS}"]
_VIDEO_PLACE = re.compile(r"""<video>|["']type["']: ?["']video""")
_MEDIA = re.compile(rf"{PICTURE}(s|_?\d+)?|(video|audio)s?{_STORED_AS}", re.IGNORECASE)
_MEDIA_FILE = re.compile(
    r"\S[^\n]{0,2000}\.(jpe?g|png|webp|gif|bmp|tiff?|avif|mp4|mov|mkv|webm|avi|wav|mp3|flac)", re.I
)


class Layout:
    """`names` are the file's dotted column names, `first` is one of its rows, and `values(name)` reads a column.

    `where` opens each message. In verl's layout the prompt is complete, so further columns are notes for rewards.
    """

    def __init__(
        self,
        names: Sequence[str],
        first: Mapping[str, Any],
        settings: DataSettings,
        template: PromptTemplate | None,
        where: str,
        class_names: Mapping[str, Sequence[str]],
        values: Callable[[str], Iterable[Any]],
        needs_prompt: bool = True,
    ) -> None:
        self._settings, self._template, self._where, self._names = settings, template, where, names
        self.columns = [name for name in names if "." not in name or name in first]
        self.columns = [name for name in self.columns if name not in settings.ignore_columns]
        usual: Sequence[str] = ["prompt"] if "prompt" in self.columns else _PROMPTS
        self.prompt = self._choose("prompt_key", "the prompt", usual)
        self._has_prompt = bool(self.prompt or template)
        if not self.prompt and ("content" in template.variables if template else needs_prompt):
            raise self._missing("prompt_key", "prompt", ", or convert the file with vlm_rl.data_prep.table")
        self._is_verls = "reward_model" in self.columns or (
            self.prompt == "prompt" and not {"data_source", "extra_info"}.isdisjoint(self.columns)
        )
        usual = ["reward_model"] if "reward_model" in self.columns else _ANSWERS
        # A reward may read these columns itself. A run that needs the label stops, and asks for data.answer_key.
        if self.prompt == "prompt" and len(self._named(usual)) > 1:
            usual = ()
        self.answer = self._choose("answer_key", "the label", usual)
        if not self.answer and settings.answer_key is None and self.prompt == "query" and "response" in self.columns:
            self.answer = "response"
        self._class_names = class_names.get(self.answer, ())
        self.closes_with_answer = self._closing_answer(first.get(self.prompt)) is not None
        self.video = self._choose_videos(first, values)
        self.image = self._choose_images(first)
        self.unread_media = [] if self._is_verls else self._other_media(first)
        shown = (self.prompt, self.answer, self.image, self.video, *(template.variables if template else ()))
        rest = [name for name in self.columns if name not in shown]
        options = option_columns(self.columns)
        self._options = options if set(options) <= set(rest) else []
        self._notes = [name for name in rest if name not in (*VERL_COLUMNS, *self._options, *self._before_prompt())]

    @property
    def has_labels(self) -> bool:
        return bool(self.answer) or self.closes_with_answer

    @property
    def has_usual_image_column(self) -> bool:
        return bool(self._named(_IMAGES))

    @property
    def has_options(self) -> bool:
        return bool(self._options) and not self._is_verls

    @property
    def prompt_columns(self) -> list[str]:
        return [name for name in (self.prompt, *self._before_prompt(), "data_source") if name in self.columns]

    def asking_turns(self, record: Mapping[str, Any]) -> Turns:
        """As they are stored in `prompt_columns`, without a closing answer."""
        return split_answer(self._turns(record))[0]

    def describe(self) -> str:
        label = self.answer or ("the assistant's last turn" if self.closes_with_answer else "none")
        label = VERL_LABEL if label == "reward_model" else label
        media = f"images: {self.image or 'no column'}" + f"; videos: {self.video}" * bool(self.video)
        options = f"; options: {', '.join(self._options)}" * bool(self._options)
        notes = f"; not shown to the model: {', '.join(self._notes):.300}" * bool(self._notes)
        prompt = self.prompt or ("the template" if self._has_prompt else "none")
        return f"prompt: {prompt}; {media}; label: {label}{options}{notes}"

    def row(
        self, index: int, record: Mapping[str, Any], load: Callable[[Any], Image], load_video: Callable[[Any], Video]
    ) -> Row:
        if fault := next(filter(None, (self.media_fault(name, record.get(name)) for name in self.unread_media)), None):
            raise BadRow(fault)
        fields = {name: None if name in (self.image, self.video) else record.get(name) for name in self.columns}
        turns, said = split_answer(self._turns(record))
        own = {name: fields[name] for name in fields if name not in (self.prompt, self.image, self.video, self.answer)}
        extra_info = _mapping(record, "extra_info")
        if self.answer != "reward_model":
            extra_info = {name: own[name] for name in own if name != "extra_info"} | extra_info
        label = self.label(_at(record, self.answer), said)
        if label is None and self.answer not in ("", "reward_model"):
            raise BadRow(f"its {self.answer} is empty: fill it in, or set data.answer_key='' if no reward needs labels")
        self._refuse_foreign(fields, turns, label, record.get(self.image))
        turns = self._worded(turns, extra_info | fields, label)
        is_text = not is_conversation(record.get(self.prompt)) and bool(turns)
        if system := self._settings.system_prompt or "":
            others = [turn for turn in turns if turn["role"] != "system"]
            turns = [{"role": "system", "content": escape(system, bool(self.video))}, *others]
        fields["prompt"] = turns[-1]["content"] if is_text else turns
        videos = record.get(self.video) or [] if self.video else None
        is_empty = not (self._has_prompt or turns or record.get(self.image) or videos)  # an agent's row may be a seed
        messages = () if is_empty else build_messages(turns, record.get(self.image), load, videos, load_video)
        return Row(index, messages, label, source_name(record.get("data_source")), extra_info, fields, system)

    def label(self, cell: Any, said: Any) -> Any:
        if self.answer == "reward_model":
            cell = _mapping({"reward_model": cell}, "reward_model").get("ground_truth")
        elif self._class_names and isinstance(cell, int):
            cell = self._class_names[cell] if 0 <= cell < len(self._class_names) else None
        return said if cell is None and self._settings.answer_key != "" else cell

    def labels(self, read: Callable[[str], list[Any]]) -> list[Any]:
        """Every row's, through `read(column)`. A bad row has None."""
        cells = read(self.answer or "reward_model")
        said = map(self._closing_answer, read(self.prompt)) if self.closes_with_answer else [None] * len(cells)
        return [_unless_bad(self.label, cell, own) for cell, own in zip(cells, said, strict=True)]

    def media_fault(self, name: str, value: Any) -> str | None:
        if not value or (isinstance(value, list) and not any(value)):
            return None
        fixes = {"video": f"set data.video_key={name}", "audio": "audio is not supported, so remove such rows"}
        fix = next((fixes[kind] for kind in fixes if kind in name.lower()), "gather a row's images in one column")
        return f"its {name} would never be shown to the model: {fix}, or set data.ignore_columns=[{name}]"

    def _refuse_foreign(self, fields: Mapping[str, Any], turns: Turns, label: Any, images: Any) -> None:
        contents = [turn["content"] for turn in turns]
        if not (self._is_verls and images):
            refuse_markup(text_in(contents))
        refuse_placeholders(f"{text_in(contents)}\n{label}", fields)
        parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
        in_prompt = [part for part in parts if isinstance(part, Mapping) and "video" not in str(part.get("type"))]
        refuse_image_options([images, in_prompt], self._settings.ignore_columns)
        if self.answer != "reward_model":
            refuse_tool_schemas({name: fields[name] for name in self._notes})

    def _worded(self, turns: Turns, fields: Mapping[str, Any], label: Any) -> Turns:
        """Through the template, and with the row's options if neither the prompt nor the template lists them."""

        def rendered(turns: Turns) -> Turns:
            if not self._template:
                return turns
            values = {name: as_text(value, bool(self.video)) for name, value in fields.items()}
            return self._template.apply(turns, values | {self.prompt: fields.get(self.prompt)})

        worded = rendered(turns)
        if not self._options:
            return worded
        asked = "\n".join(text_in(turn["content"]) for turn in worded)
        try:
            options = unlisted_options(asked, {name: fields[name] for name in self._options}, label, self._is_verls)
        except BadRow as error:
            if self._is_verls:
                return worded
            hide = f"data.ignore_columns=[{','.join(self._options)}]"
            raise BadRow(f"{error}, as data.prompt_template can. To ask without them, set {hide}") from None
        if options and self._template and "content" in self._template.variables:
            return rendered(with_text(turns, options))
        return with_text(worded, options) if options else worded

    def _before_prompt(self) -> list[str]:
        """The columns that hold earlier turns."""
        names = ["history"] * (self.prompt == "query") + ["system"] * (self.answer != "reward_model")
        return [name for name in names if name in self.columns]

    def _turns(self, record: Mapping[str, Any]) -> Turns:
        turns = as_turns(record.get(self.prompt)) if self.prompt else []
        if "history" in self._before_prompt():
            pairs = record.get("history") or []
            if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                raise BadRow(f"its history is {pairs!r:.60}: make it a list of [query, response] pairs")
            roles = ("user", "assistant")
            turns[:0] = [{"role": role, "content": pair[side]} for pair in pairs for side, role in enumerate(roles)]
        system = record.get("system") if "system" in self._before_prompt() else None
        if system and all(turn["role"] != "system" for turn in turns):
            turns.insert(0, {"role": "system", "content": system})
        return turns

    def _closing_answer(self, prompt: Any) -> Any:
        return _unless_bad(lambda: split_answer(as_turns(prompt))[1])

    def _named(self, patterns: Sequence[str]) -> list[str]:
        return [self.columns[place] for place in matching_columns(self.columns, patterns)]

    def _choose(self, key: str, what: str, usual: Sequence[str]) -> str:
        if (chosen := getattr(self._settings, key)) is not None:
            if chosen and chosen not in (self._names if key == "answer_key" else self.columns):
                raise self._missing(key, chosen)
            return chosen
        if len(found := self._named(usual)) > 1:
            rivals = " and ".join(found)
            raise UserError(f"{self._where}: {rivals} could each be {what}: choose with data.{key}={found[0]}")
        return next(iter(found), "")

    def _choose_videos(self, first: Mapping[str, Any], values: Callable[[str], Iterable[Any]]) -> str:
        if (chosen := self._settings.video_key) is not None:
            return chosen if chosen in self.columns else ""
        columns = self._named(_VIDEOS[-1:])
        if self._is_verls and columns and not self._named(["videos"]):
            # A column of text may only say where the images came from. Then no prompt has a place for a video.
            has_clips = any(clip and not isinstance(clip, str) for name in columns for clip in values(name))
            is_alone = not first.get("images") and any(_is_media(first.get(name), by_name=True) for name in columns)
            if not (has_clips or is_alone or any(_VIDEO_PLACE.search(str(one)) for one in values(self.prompt))):
                return ""
        return self._choose("video_key", "the videos", _VIDEOS)

    def _choose_images(self, first: Mapping[str, Any]) -> str:
        if (chosen := self._settings.image_key) is not None:
            return chosen if chosen in self.columns else ""  # `Dataset` knows whether it is a text-only file
        if chosen := self._choose("image_key", "the images", _IMAGES):
            return chosen
        if others := [name for name in self._others() if _is_media(first.get(name), by_name=True)]:
            raise UserError(
                f"{self._where}: its {others[0]} would never be shown to the model: set data.image_key={others[0]}, "
                f"data.video_key={others[0]}, or data.ignore_columns=[{others[0]}]"
            )
        return ""

    def _other_media(self, first: Mapping[str, Any]) -> list[str]:
        others = [name for name in self.columns if name not in (self.prompt, self.answer, self.image, self.video)]
        if self._settings.image_key is not None:  # the user has chosen among the images
            return [name for name in others if name not in self._others()]
        return [name for name in others if _MEDIA.fullmatch(name) or _is_media(first.get(name), by_name=False)]

    def _others(self) -> list[str]:
        """The columns that are not the prompt, the label, video or audio."""
        others = (name for name in self.columns if name not in (self.prompt, self.answer, self.video))
        return [name for name in others if not (_MEDIA.fullmatch(name) and re.match("video|audio", name, re.I))]

    def _missing(self, key: str, name: str, alternative: str = "") -> UserError:
        choices = ", ".join(self.columns)
        return UserError(f"{self._where} has no column {name!r}: set data.{key} to one of {choices}{alternative}")


def source_name(value: Any) -> str:
    """A `data_source` value as text."""
    return "" if value is None else str(value)


def _is_media(value: Any, by_name: bool) -> bool:
    """Beside a column of images, a file's name is only a note of where one came from."""
    if isinstance(value, list):
        return any(_is_media(item, by_name) for item in value[:1])
    if isinstance(value, Mapping):
        return {"bytes", "path"} <= value.keys()
    if isinstance(value, str):
        return is_inline(value) or (by_name and bool(_MEDIA_FILE.fullmatch(value)))
    return isinstance(value, bytes) and is_inline(b64encode(value[:48]).decode())  # not a checksum


def _at(record: Mapping[str, Any], dotted_name: str) -> Any:
    if dotted_name in record or "." not in dotted_name:
        return record.get(dotted_name)
    parent, _, rest = dotted_name.partition(".")
    return _at(_mapping(record, parent), rest)


def _mapping(record: Mapping[str, Any], column: str) -> dict[str, Any]:
    value = record.get(column) or {}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise BadRow(f"{column} is {record[column]!r:.60}: make it a struct or a JSON object")
    return value


def _unless_bad(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except BadRow:
        return None
