"""Gemma 3: one square for each image, whose tokens see each other both ways, and sliding layers between full ones."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFiles, within_pixels
from vlm_rl.types import PromptImage


class Gemma3(FastFamily):
    image_processor_class = Gemma3ImageProcessorPil
    processor_limits_pixels = False
    images_see_both_ways = True
    sglang_refusal = "the server lets an image's tokens see each other only under Triton, which has never been tested"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.image_marker = files.tokenizer.boi_token
        self._max_pixels: int | None = None
        fits = files.config.mm_tokens_per_image <= self.text_config.sliding_window
        self.vllm_refusal = (
            None if fits else "the server reads an image causally if it is longer than the sliding window"
        )

    def limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if min_pixels is not None:
            raise UserError("model.min_pixels does nothing for Gemma 3, whose images have one size: set it to null")
        self._max_pixels = max_pixels

    def lay_out(self, image: Image) -> PromptImage:
        size = self.image_processor.size
        image = within_pixels(image, self._max_pixels)
        return PromptImage(image, (size.height, size.width), self.files.config.mm_tokens_per_image)

    def seen_size(self, image: PromptImage) -> tuple[int, int]:
        return image.grid[1], image.grid[0]

    def image_text(self, image: PromptImage, placeholder: str) -> str:
        return f"\n\n{self.image_marker}{placeholder * image.num_tokens}{self.files.tokenizer.eoi_token}\n\n"

    def rotary(self, decoder: Any, hidden: Tensor, positions: Tensor) -> Sequence[Any]:
        tables = {kind: decoder.rotary_emb(hidden, positions, kind) for kind in set(self.layer_kinds)}
        return [tables[kind] for kind in self.layer_kinds]

    def pixels(self, images: Sequence[PromptImage], **options: bool) -> Tensor:
        pictures = [one.image for one in images]
        return self.image_processor(pictures, do_pan_and_scan=False, return_tensors="pt", **options)["pixel_values"]

    def preprocess(self, image: PromptImage) -> Tensor:
        return self.pixels([image], do_rescale=False, do_normalize=False).byte()

    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        weight = next(model.model.vision_tower.parameters())
        pixels = self.tower_input(images, weight.device).to(weight)
        return list(model.model.get_image_features(pixels, return_dict=True).pooler_output[:, :, None])
