"""A folder of photos, labelled by the positions that the camera stored in them."""

from collections.abc import Iterator
from typing import Any

from PIL import ExifTags, Image

from vlm_rl.data.images import image_size
from vlm_rl.errors import BadRow

from . import examples
from .examples import Example, Outcome, attempt
from .image_refs import image_file
from .source import Source

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif")
_GPS = ExifTags.GPS


def photo_names(source: Source, without_exif: bool = False) -> list[str]:
    """`without_exif` adds the formats that cannot hold any."""
    suffixes = _SUFFIXES + (".bmp", ".gif", ".ppm", ".pgm", ".jfif") * without_exif
    return [name for name in source.glob("**/*") if name.lower().endswith(suffixes)]


def read_photos(source: Source, names: list[str]) -> Iterator[Outcome]:
    for number, name in enumerate(names):
        yield attempt(f"{source.name}/{name}, row {number}", _example, name, source.fetch(name))


def _example(name: str, path: str) -> Example:
    image_size(path)  # says what is wrong with a file that is no image
    try:
        with Image.open(path) as image:
            gps = image.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        lat = _degrees(gps[_GPS.GPSLatitude], gps[_GPS.GPSLatitudeRef], "NS")
        lon = _degrees(gps[_GPS.GPSLongitude], gps[_GPS.GPSLongitudeRef], "EW")
    except (KeyError, ValueError, TypeError, SyntaxError, ZeroDivisionError):
        lat = lon = 0.0
    # Without a fix, cameras write zeros, or fractions of 0/0.
    if not abs(lat) + abs(lon) > 0 or gps.get(_GPS.GPSStatus) == "V":
        raise BadRow("the photo has no EXIF position: export it with its location, or label it in a table")
    return examples.geospot({"id": name, "lat": lat, "lon": lon}, [image_file(path)])


def _degrees(parts: Any, side: str, hemispheres: str) -> float:
    value = sum(float(part) / 60**place for place, part in enumerate(parts if isinstance(parts, tuple) else [parts]))
    return round(-value if hemispheres.index(side.upper()[:1] or "?") else value, 7)
