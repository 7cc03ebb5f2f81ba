"""Images as the data URLs that requests carry."""

import hashlib
from typing import Any

from PIL import Image, ImageOps

from vlm_rl.envs.agent.errors import ApiError
from vlm_rl.envs.base import as_observation
from vlm_rl.types import images_in
from vlm_rl.utils.data_urls import FORMATS, data_url, open_base64

MAX_NEW_PIXELS = 100_000_000  # in the images that one request adds


def image_part(image: Image.Image) -> dict[str, Any]:
    """Return the image as a part of a message's content, for a program to send."""
    return {"type": "image_url", "image_url": {"url": data_url(image, "PNG", compress_level=1)}}


class ImageReader:
    """Reads one request's images. `known` holds those of the whole episode, so each is decoded and stored once."""

    def __init__(self, known: dict[bytes, Image.Image]) -> None:
        self._known, self._pixels = known, 0

    def read(self, url: str) -> Image.Image:
        header, _, data = url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise _refusal("the endpoint opens no address or file: send each image as data:image/png;base64,...")
        if (digest := hashlib.sha256(data.encode()).digest()) not in self._known:
            self._known[digest] = self._decoded(data)
        return self._known[digest]

    def _decoded(self, data: str) -> Image.Image:
        try:
            image = open_base64(data)
            self._pixels += image.width * image.height
            if self._pixels > MAX_NEW_PIXELS:
                raise Image.DecompressionBombError
            return images_in(as_observation(ImageOps.exif_transpose(image)))[0]
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise _refusal(f"the new images have more than {MAX_NEW_PIXELS:,} pixels: scale them down") from None
        except Exception:  # decoders raise many kinds
            raise _refusal(f"an image is damaged, or its format is not one of {', '.join(FORMATS)}") from None


def _refusal(message: str) -> ApiError:
    return ApiError(message, "messages", "invalid_image_url")
