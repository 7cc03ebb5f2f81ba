"""InternVL, in its `-hf` checkpoints: square tiles chosen by aspect ratio, and a thumbnail if there are several."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import (
    GotOcr2ImageProcessorPil,
    get_optimal_tiled_canvas,
)

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFiles, Tiled
from vlm_rl.types import PromptImage


class InternVL(FastFamily):
    image_processor_class = GotOcr2ImageProcessorPil
    sglang_refusal = "the server's InternVL is the model of the remote code, with other weights than this one's"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.image_processor.crop_to_patches = True  # as InternVLProcessor asks on every call
        self.has_llama_layers = self.text_config.model_type in ("llama", "qwen2", "qwen3", "qwen3_moe")
        self.vllm_refusal = None
        if not self.has_llama_layers:
            self.vllm_refusal = f"its {self.text_config.model_type} decoder has not been tested against the real server"
        elif (files.config.vision_feature_layer, files.config.vision_feature_select_strategy) != (-1, "default"):
            self.vllm_refusal = "the server ignores its vision_feature_layer and vision_feature_select_strategy"

    def limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if min_pixels is not None:
            raise UserError("model.min_pixels does nothing for InternVL, whose tiles have one size: set it to null")
        processor = self.image_processor
        if max_pixels is not None:
            tiles = max_pixels // (processor.size.height * processor.size.width)
            processor.max_patches = max(processor.min_patches, min(processor.max_patches, tiles))

    def lay_out(self, image: Image) -> PromptImage:
        processor, tile = self.image_processor, self.image_processor.size
        limits = (tile.height, tile.width), processor.min_patches, processor.max_patches
        columns, rows = get_optimal_tiled_canvas((image.height, image.width), *limits)
        tiles = rows * columns + (rows * columns > 1)
        return PromptImage(image, (rows, columns), tiles * self.files.config.image_seq_length)

    def seen_size(self, image: PromptImage) -> tuple[int, int]:
        rows, columns = image.grid
        return columns * self.image_processor.size.width, rows * self.image_processor.size.height

    def shrunk(self, image: PromptImage) -> PromptImage:
        tile, tiles = self.image_processor.size, image.num_tokens // self.files.config.image_seq_length
        if tiles * tile.height * tile.width >= image.image.width * image.image.height:
            return image
        return Tiled.of(image, self.preprocess(image).permute(0, 2, 3, 1).numpy())

    def preprocess(self, image: PromptImage) -> Tensor:
        return self.tiles(image, do_rescale=False, do_normalize=False).byte()

    def tiles(self, image: PromptImage, **options: bool) -> Tensor:
        images = [image.image]
        if isinstance(image, Tiled):
            images, options["crop_to_patches"] = image.tiles(self.image_processor.size.height), False
        return self.image_processor(images=images, return_tensors="pt", **options)["pixel_values"]

    def image_text(self, image: PromptImage, placeholder: str) -> str:
        tokenizer = self.files.tokenizer
        return tokenizer.start_image_token + placeholder * image.num_tokens + tokenizer.end_image_token

    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        pixels = self.tower_input(images, next(model.model.vision_tower.parameters()).device)
        # On a CPU, tiles run fastest alone, while their activations fit its cache.
        parts = pixels.split(len(pixels) if pixels.is_cuda else 1)
        features = torch.cat([model.model.get_image_features(part, return_dict=True).pooler_output for part in parts])
        return list(features.flatten(0, 1)[:, None].split([image.num_tokens for image in images]))
