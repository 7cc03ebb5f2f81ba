"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL (dense and MoE): images and video at their own size, M-RoPE and DeepStack."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import vision_utils
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from vlm_rl.errors import UserError
from vlm_rl.models.families.base import FastFamily, ModelFiles
from vlm_rl.models.families.qwen_video import MAX_ASPECT_RATIO, Qwen2Video, Qwen3Video
from vlm_rl.models.ops.attention import WINDOWED
from vlm_rl.settings import VideoSettings
from vlm_rl.types import FramePlan, Prompt, PromptFrames, PromptImage, Video, VideoInfo
from vlm_rl.utils.background import results_of_all
from vlm_rl.utils.frames import resize_frame


def _clamp_overflow(_: Any, inputs: tuple[Tensor]) -> Tensor:
    """Qwen2.5-VL's last vision block overflows float16 on large images. A norm follows, and vLLM clamps it too."""
    largest = torch.finfo(torch.float16).max
    return inputs[0].clamp(-largest, largest)


class QwenVL(FastFamily):
    image_processor_class = Qwen2VLImageProcessorPil
    has_llama_layers = True
    sglang_refusal: str | None = None
    vllm_refusal: str | None = None

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        config, name_of = files.config, self.chat.tokenizer.convert_ids_to_tokens
        self._video_pad = name_of(config.video_token_id)
        self._block = name_of(config.vision_start_token_id) + "{}" + name_of(config.vision_end_token_id)
        # From Qwen3 on, each pair of frames is a block of its own, after its time as text.
        self.writes_times = not config.model_type.startswith("qwen2")
        self.video_marker = self._block.format(self._video_pad) if self.writes_times else self._video_pad
        sampler = Qwen3Video if self.writes_times else Qwen2Video
        self._video = sampler(files.video_config, self._token_side, self.image_processor.temporal_patch_size)

    @property
    def _token_side(self) -> int:
        return self.image_processor.patch_size * self.image_processor.merge_size

    def take_over_attention(self, model: Any) -> None:
        super().take_over_attention(model)
        config = copy.copy(model.model.visual.config)  # transformers would refuse to build a model with this name
        config._attn_implementation = WINDOWED
        for block in model.model.visual.blocks:
            block.attn.config = config
        if model.dtype == torch.float16 and model.config.model_type == "qwen2_5_vl":
            model.model.visual.merger.register_forward_pre_hook(_clamp_overflow)

    def limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if max_pixels is not None and max_pixels < self._token_side**2:
            raise UserError(f"model.max_pixels={max_pixels} is under one token: use {self._token_side**2} or more")
        size = self.image_processor.size
        size.longest_edge = max_pixels or size.longest_edge
        size.shortest_edge = min(min_pixels or size.shortest_edge, size.longest_edge)

    def lay_out(self, image: Image) -> PromptImage:
        if min(image.size) < (thinnest := math.ceil(max(image.size) / MAX_ASPECT_RATIO)):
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
        if not is_larger:
            return image
        first, *others = self._resized(image)
        image = replace(image, image=first)
        return replace(image, others=tuple(others)) if isinstance(image, PromptFrames) else image

    def _resized(self, image: PromptImage) -> list[Image]:
        """As the processor would do it, but a second time changes nothing."""
        size, resample = self.seen_size(image), self.image_processor.resample
        if isinstance(image, PromptFrames):
            return [resize_frame(frame, size, resample) for frame in (image.image, *image.others)]
        return [image.image.resize(size, resample)]

    def plan_video(self, info: VideoInfo) -> FramePlan:
        indices = tuple(self._video.indices(info))
        return FramePlan(indices, self._video.frame_size(info, len(indices)), self.image_processor.resample)

    def video_processor_config(self, settings: VideoSettings | None) -> dict[str, Any]:
        return super().video_processor_config(settings) | self._video.processor_config(settings)

    def lay_out_video(self, video: Video) -> tuple[str, Sequence[PromptFrames]]:
        info, count, together = video.info, len(video.frames), self.image_processor.temporal_patch_size
        columns, rows = (edge // self._token_side for edge in self._video.frame_size(info, count))
        pairs = [[min(start + one, count - 1) for one in range(together)] for start in range(0, count, together)]
        frames = [
            PromptFrames(
                video.frames[first],
                (rows, columns),
                rows * columns,
                others=tuple(video.frames[one] for one in rest),
                time=time,
            )
            for (first, *rest), time in zip(pairs, self._time_positions(video, len(pairs)), strict=True)
        ]
        if not self.writes_times:
            return self.image_marker * len(frames), frames
        seconds = [(video.indices[pair[0]] / info.fps + video.indices[pair[-1]] / info.fps) / 2 for pair in pairs]
        return "".join(f"<{time:.1f} seconds>{self._block.format(self.image_marker)}" for time in seconds), frames

    def _time_positions(self, video: Video, pairs: int) -> list[int]:
        if self.files.config.model_type != "qwen2_5_vl":
            return [0] * pairs if self.writes_times else list(range(pairs))
        sampled_fps = len(video.frames) / video.info.total_frames * video.info.fps
        seconds = torch.tensor(self.image_processor.temporal_patch_size / sampled_fps)  # floored in float32
        return (torch.arange(pairs) * (self.files.config.vision_config.tokens_per_second * seconds)).long().tolist()

    def image_text(self, image: PromptImage, placeholder: str) -> str:
        return (self._video_pad if isinstance(image, PromptFrames) else placeholder) * image.num_tokens

    def positions(self, prompt: Prompt, start: int) -> np.ndarray:
        """(time, row, column). Text counts up on all three; an image takes as many places as its longer side."""
        pieces, done, origin = [], 0, start
        for image in prompt.images:
            is_frames = isinstance(image, PromptFrames)
            first = prompt.token_ids.index(self.files.config.video_token_id if is_frames else self.image_token_id, done)
            if first > done:  # or else it is a later pair of the same clip
                pieces.append(np.tile(np.arange(start, start + first - done), (3, 1)))
                origin = start = start + first - done
            pieces.append(origin + np.indices((1, *image.grid)).reshape(3, -1))
            pieces[-1][0] += image.time if isinstance(image, PromptFrames) else 0
            start, done = max(start, int(pieces[-1].max()) + 1), first + image.num_tokens
        pieces.append(np.tile(np.arange(start, start + len(prompt) - done), (3, 1)))
        return np.concatenate(pieces, axis=1)

    def rotary_input(self, positions: Tensor) -> Tensor:
        return positions[:, None].expand(3, -1, -1)

    def patches(self, images: Sequence[PromptImage], **options: bool) -> tuple[Tensor, Tensor]:
        """The tower's input, and each image's grid of patches."""
        calls = [partial(self._patches_of, image, **options) for image in images]
        patches, grids = zip(*results_of_all(calls, torch.get_num_threads()), strict=True)  # a GPU waits meanwhile
        return torch.cat(patches), torch.cat(grids)

    def _patches_of(self, image: PromptImage, **options: bool) -> tuple[Tensor, Tensor]:
        process = partial(self.image_processor, do_resize=False, return_tensors="pt", **options)
        first, *others = (process(images=[frame]) for frame in self._resized(image))
        # The processor repeats an image along time. A pair's later frames take the place of those copies.
        patches = first["pixel_values"].unflatten(1, (3, self.image_processor.temporal_patch_size, -1))
        for time, frame in enumerate(others, 1):
            patches[:, :, time] = frame["pixel_values"].view_as(patches)[:, :, 0]
        return first["pixel_values"], first["image_grid_thw"]

    def preprocess(self, image: PromptImage) -> Tensor:
        return self._patches_of(image, do_rescale=False, do_normalize=False)[0].byte().unflatten(1, (3, -1))

    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        """The tower attends within a pair of frames and no further, so a pair is encoded as an image is."""
        tower, merge = model.model.visual, self.image_processor.merge_size
        pixels = self.tower_input(images, next(tower.parameters()).device).flatten(1)
        # The grid stays on the host, so the lengths that come of it are never read back from the device.
        grid = torch.tensor([(1, image.grid[0] * merge, image.grid[1] * merge) for image in images])
        output = model.model.get_image_features(pixels, grid, return_dict=True, **_indexes(tower, grid, pixels.device))
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        # Some transformers releases split a level by image, and some do not.
        joined = [level if isinstance(level, Tensor) else torch.cat(list(level)) for level in levels]
        return list(torch.stack(joined, dim=1).split([image.num_tokens for image in images]))


def _indexes(tower: Any, grid: Tensor, device: torch.device) -> dict[str, Tensor]:
    """What the tower would work out from the grid, and needs on its own device."""
    merge = tower.spatial_merge_size
    found, on_host = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}, {}
    if hasattr(tower, "window_size"):
        windows = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        found["window_index"], on_host["cu_window_seqlens"] = windows
    if hasattr(tower, "num_grid_per_side"):
        found["interp_indices"], found["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        )
    return {name: tensor.to(device) for name, tensor in found.items()} | on_host
