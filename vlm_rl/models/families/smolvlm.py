"""SmolVLM (Idefics3) and SmolVLM2: square tiles of a fixed token count, and one tile of the whole image."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from PIL.Image import Image, fromarray
from torch import Tensor

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily
from vlm_rl.types import PromptImage

_BOUNDARY = "<fake_token_around_image>"
_UNSPLIT_PIXELS = 512 * 512


class _Tiled(PromptImage):
    """Its `image` is the processor's tiles, one under another."""


class SmolVLM(FastFamily):
    cpu_batch_tokens = 256

    @property
    def _tile_tokens(self) -> int:
        config = self.files.config
        return (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2

    def limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if min_pixels is not None:
            raise UserError("model.min_pixels does nothing for SmolVLM, whose tiles have one size: set it to null")
        if max_pixels is None:
            return
        processor = self.image_processor
        tile = processor.max_image_size["longest_edge"]
        tiles_across = math.isqrt(max_pixels) // tile
        if max_pixels <= _UNSPLIT_PIXELS or tiles_across < 2:
            processor.do_image_splitting = False
        else:
            processor.size.longest_edge = min(processor.size.longest_edge, tiles_across * tile)

    def lay_out(self, image: Image) -> PromptImage:
        _, rows, columns = self.image_processor.get_number_of_image_patches(image.height, image.width, {})
        return PromptImage(image, (rows, columns), (rows * columns + 1) * self._tile_tokens)

    def seen_size(self, image: PromptImage) -> tuple[int, int]:
        rows, columns = image.grid
        tile = self.image_processor.max_image_size["longest_edge"]
        return tile * max(columns, 1), tile * max(rows, 1)

    def shrunk(self, image: PromptImage) -> PromptImage:
        tile_pixels = self.image_processor.max_image_size["longest_edge"] ** 2
        if image.num_tokens // self._tile_tokens * tile_pixels >= image.image.width * image.image.height:
            return image
        tiles = self._pixels([image.image], do_rescale=False, do_normalize=False).byte()
        column = fromarray(tiles.permute(0, 2, 3, 1).flatten(0, 1).numpy())
        return _Tiled(column, image.grid, image.num_tokens, image.digest, image.transient)

    def image_text(self, image: PromptImage, placeholder: str) -> str:
        rows, columns = image.grid
        tile = placeholder * self._tile_tokens
        lines = [
            "".join(f"{_BOUNDARY}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{_BOUNDARY}<global-img>{tile}{_BOUNDARY}"

    def _tiles(self, image: PromptImage) -> Tensor:
        """One image a call, so that no tile is padding. `get_image_features` would drop an all-zero tile as such."""
        if isinstance(image, _Tiled):
            width, height = image.image.size
            tiles = [image.image.crop((0, top, width, top + width)) for top in range(0, height, width)]
            return self._pixels(tiles, do_resize=False, do_image_splitting=False)
        return self._pixels([image.image])

    def _pixels(self, images: list[Image], **options: bool) -> Tensor:
        return self.image_processor(images=[images], return_tensors="pt", **options)["pixel_values"][0]

    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # PIL resizes without the GIL
            tiles = list(pool.map(self._tiles, images))
        tower = model.model.vision_model
        # Channels last, or the patches come out transposed and every layer pays for it.
        pixels = torch.cat(tiles).to(tower.embeddings.patch_embedding.weight, memory_format=torch.channels_last)
        # On a CPU, tiles run fastest alone, while their activations fit its cache.
        patches = [
            tower(pixel_values=part).last_hidden_state for part in pixels.split(len(pixels) if pixels.is_cuda else 1)
        ]
        features = torch.cat(list(map(model.model.connector, patches))).flatten(0, 1)
        return list(features[:, None].split([image.num_tokens for image in images]))
