"""An OpenEnv observation, which is a JSON object, as text and images."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from vlm_rl.utils.data_urls import open_base64

# A data URL, or the way that a PNG, JPEG, GIF or WebP file begins in base64.
_ENCODED = re.compile(r"data:image/[\w.+-]+;base64,|(?=iVBORw0KGgo|/9j/[\w+/]{60}|R0lGOD[dl]h|UklGR.{6}XRUJQ)")
_SMALLEST_SIDE = 16  # a smaller array of numbers is a board, and not a picture


def parts_of(observation: Mapping[str, Any], fields: Sequence[str] | None) -> list[str | Image.Image]:
    """A line for each field, with its name unless it is the only text. `metadata` is shown only if `fields` has it."""
    names = [name for name in observation if name != "metadata"] if fields is None else fields
    shown = [item for name in names for item in _items(name, observation)]
    is_named = sum(isinstance(value, str) for _, value in shown) > 1
    parts: list[str | Image.Image] = []
    for is_text, run in groupby(shown, lambda item: isinstance(item[1], str)):
        if is_text:
            parts.append("\n".join(f"{name}: {value}" if is_named else str(value) for name, value in run))
        else:
            parts += (value for _, value in run)
    return parts


def _items(name: str, holder: Mapping[str, Any]) -> Iterator[tuple[str, str | Image.Image]]:
    value = holder.get(name)
    if name.endswith("_shape") and _from_pixels(holder.get(name.removesuffix("_shape")), value):
        return
    if image := _from_pixels(value, holder.get(f"{name}_shape")):
        yield name, image
        return
    images: list[Image.Image] = []
    rest = _without_images(value, images)
    yield from ((name, image) for image in images)
    if rest not in (None, "", [], {}):
        yield name, rest if isinstance(rest, str) else json.dumps(rest, ensure_ascii=False)


def _without_images(value: Any, images: list[Image.Image]) -> Any:
    """Moves the images in a JSON value to `images`."""
    if isinstance(value, str) and (start := _ENCODED.match(value)):
        images.append(open_base64(value[start.end() :]))
        return None
    if image := _from_pixels(value):
        images.append(image)
        return None
    if isinstance(value, dict):
        return {key: rest for key, one in value.items() if (rest := _without_images(one, images)) is not None}
    if isinstance(value, list):
        return [rest for one in value if (rest := _without_images(one, images)) is not None or one is None]
    return value


def _from_pixels(value: Any, shape: Any = None) -> Image.Image | None:
    """Rows of RGB or RGBA bytes, or a flat list with its `shape`, which may also be grey."""
    if not isinstance(value, list) or len(value) < _SMALLEST_SIDE:
        return None
    with suppress(ValueError, TypeError):
        array = np.array(value) if shape is None else np.reshape(value, shape)
        is_picture = array.shape[2:] in ((3,), (4,)) or (array.ndim == 2 and shape is not None)
        is_bytes = array.dtype.kind == "i" and 0 <= array.min() <= array.max() <= 255
        if is_picture and is_bytes and min(array.shape[:2]) >= _SMALLEST_SIDE:
            return Image.fromarray(array.astype(np.uint8))
    return None
