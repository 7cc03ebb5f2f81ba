"""Keeps preprocessed images in the host's memory, so that each is resized once, however many passes read it."""

from collections.abc import Hashable
from weakref import WeakValueDictionary, finalize

from PIL.Image import Image
from torch import Tensor

from vlm_rl.types import PromptImage

MAX_BYTES = 2 << 30  # about 340 images of 1,024 tokens for Qwen3-VL


class PixelCache:
    """An entry lasts as long as the image that it was made from. Any thread may use it.

    When it is full it takes no more. Making room would evict the batch in training for the next one, or the reverse.
    """

    def __init__(self) -> None:
        self._entries: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self._by_source: dict[int, Tensor] = {}  # images cannot be hashed

    @property
    def bytes(self) -> int:
        return sum(pixels.nbytes for pixels in self._by_source.copy().values())

    @property
    def is_full(self) -> bool:
        return self.bytes >= MAX_BYTES

    def get(self, image: PromptImage) -> Tensor | None:
        return self._entries.get((image.digest, image.grid))

    def put(self, image: PromptImage, pixels: Tensor, source: Image) -> None:
        if not image.digest or self.is_full:
            return
        if id(source) not in self._by_source:
            finalize(source, self._by_source.pop, id(source), None)
        self._entries[image.digest, image.grid] = self._by_source[id(source)] = pixels
