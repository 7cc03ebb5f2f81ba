"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL (dense and MoE): images at their own size, M-RoPE and DeepStack."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily
from vlm_rl.models.ops.attention import WINDOWED
from vlm_rl.types import Prompt, PromptImage

_MAX_ASPECT_RATIO = 200  # the image processor raises beyond it


class QwenVL(FastFamily):
    @property
    def _token_side(self) -> int:
        return self.image_processor.patch_size * self.image_processor.merge_size

    def take_over_attention(self, model: Any) -> None:
        super().take_over_attention(model)
        config = copy.copy(model.model.visual.config)  # transformers would refuse to build a model with this name
        config._attn_implementation = WINDOWED
        for block in model.model.visual.blocks:
            block.attn.config = config

    def limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if max_pixels is not None and max_pixels < self._token_side**2:
            raise UserError(f"model.max_pixels={max_pixels} is under one token: use {self._token_side**2} or more")
        size = self.image_processor.size
        size.longest_edge = max_pixels or size.longest_edge
        size.shortest_edge = min(min_pixels or size.shortest_edge, size.longest_edge)

    def lay_out(self, image: Image) -> PromptImage:
        if min(image.size) < (thinnest := math.ceil(max(image.size) / _MAX_ASPECT_RATIO)):
            image = image.resize((max(image.width, thinnest), max(image.height, thinnest)))
        size, side = self.image_processor.size, self._token_side
        height, width = smart_resize(image.height, image.width, side, size.shortest_edge, size.longest_edge)
        rows, columns = height // side, width // side
        return PromptImage(image, (rows, columns), rows * columns)

    def seen_size(self, image: PromptImage) -> tuple[int, int]:
        rows, columns = image.grid
        return columns * self._token_side, rows * self._token_side

    def shrunk(self, image: PromptImage) -> PromptImage:
        is_larger = image.image.width * image.image.height > image.num_tokens * self._token_side**2
        return replace(image, image=self._resized(image)) if is_larger else image

    def _resized(self, image: PromptImage) -> Image:
        """As the image processor would do it, but a second time changes nothing."""
        return image.image.resize(self.seen_size(image), self.image_processor.resample)

    def image_text(self, image: PromptImage, placeholder: str) -> str:
        return placeholder * image.num_tokens

    def positions(self, prompt: Prompt, start: int) -> np.ndarray:
        """(time, row, column). Text counts up on all three; an image takes as many places as its longer side."""
        pieces, done = [], 0
        for image in prompt.images:
            first = prompt.token_ids.index(self.image_token_id, done)
            pieces.append(np.tile(np.arange(start, start + first - done), (3, 1)))
            start += first - done
            pieces.append(start + np.indices((1, *image.grid)).reshape(3, -1))
            start += max(image.grid)
            done = first + image.num_tokens
        pieces.append(np.tile(np.arange(start, start + len(prompt) - done), (3, 1)))
        return np.concatenate(pieces, axis=1)

    def rotary_input(self, positions: Tensor) -> Tensor:
        return positions[:, None].expand(3, -1, -1)

    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        inputs = self.image_processor(images=list(map(self._resized, images)), do_resize=False, return_tensors="pt")
        inputs = inputs.to(next(model.model.visual.parameters()).device)
        output = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"], return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        # Some transformers releases split a level by image, and some do not.
        joined = [level if isinstance(level, Tensor) else torch.cat(list(level)) for level in levels]
        return list(torch.stack(joined, dim=1).split([image.num_tokens for image in images]))
