"""Images in base64, as HTTP APIs carry them."""

import base64
from io import BytesIO
from typing import Any

from PIL import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def data_url(image: Image.Image, image_format: str, **options: Any) -> str:
    """`options` are those of Pillow's `save`."""
    image.save(file := BytesIO(), image_format, **options)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def open_base64(data: str) -> Image.Image:
    """Only its header is read, so its size can be checked before it is decoded."""
    return Image.open(BytesIO(base64.b64decode(data)), formats=FORMATS)
