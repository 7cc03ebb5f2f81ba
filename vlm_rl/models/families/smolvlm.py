"""SmolVLM (Idefics3) and SmolVLM2: square tiles of a fixed token count, and one tile of the whole image."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import torch
from num2words import num2words
from PIL.Image import Image
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.families.base import FastFamily, ModelFiles, Tiled
from vlm_rl.settings import VideoSettings
from vlm_rl.types import FramePlan, PromptFrames, PromptImage, Video, VideoInfo
from vlm_rl.utils.frames import resize_frame

_BOUNDARY = "<fake_token_around_image>"
_UNSPLIT_PIXELS = 512 * 512


class SmolVLM(FastFamily):
    image_processor_class: ClassVar[Any] = Idefics3ImageProcessorPil
    cpu_batch_tokens = 256
    has_llama_layers = True
    sglang_refusal = vllm_refusal = None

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
        is_small = image.num_tokens // self._tile_tokens * tile_pixels >= image.image.width * image.image.height
        if is_small or isinstance(image, PromptFrames):
            return image
        return Tiled.of(image, self.tile_pixels(image))

    def tile_pixels(self, image: PromptImage) -> np.ndarray:
        """[tiles, height, width, 3] in bytes, as the tower sees them."""
        return self.preprocess(image).permute(0, 2, 3, 1).numpy()

    def preprocess(self, image: PromptImage) -> Tensor:
        return self.tiles(image, do_rescale=False, do_normalize=False).byte()

    def image_text(self, image: PromptImage, placeholder: str) -> str:
        rows, columns = image.grid
        tile = placeholder * self._tile_tokens
        lines = [
            "".join(f"{_BOUNDARY}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{_BOUNDARY}<global-img>{tile}{_BOUNDARY}"

    def tiles(self, image: PromptImage, **options: bool) -> Tensor:
        """One image a call, so that no tile is padding. `get_image_features` would drop an all-zero tile as such."""
        if isinstance(image, Tiled):
            return self._pixels(image.tiles(image.image.width), do_resize=False, do_image_splitting=False, **options)
        return self._pixels([image.image], **options)

    def _pixels(self, images: list[Image], **options: bool) -> Tensor:
        return self.image_processor(images=[images], return_tensors="pt", **options)["pixel_values"][0]

    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        tower = model.model.vision_model
        weight = tower.embeddings.patch_embedding.weight
        # Channels last, or the patches come out transposed and every layer pays for it.
        pixels = self.tower_input(images, weight.device).to(weight, memory_format=torch.channels_last)
        # On a CPU, tiles run fastest alone, while their activations fit its cache.
        patches = [
            tower(pixel_values=part).last_hidden_state for part in pixels.split(len(pixels) if pixels.is_cuda else 1)
        ]
        features = torch.cat(list(map(model.model.connector, patches))).flatten(0, 1)
        return list(features[:, None].split([image.num_tokens for image in images]))


class SmolVLM2(SmolVLM):
    """Also reads video: each frame is one tile after its time as text, so its features serve any clip."""

    image_processor_class = SmolVLMImageProcessorPil
    video_marker = _BOUNDARY

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.chat.video_part = {"type": "text", "text": _BOUNDARY}  # the stored template drops a video's part
        self._sampling: Any = {"fps": 1, "max_frames": 64} | (files.video_config.get("video_sampling") or {})

    def plan_video(self, info: VideoInfo) -> FramePlan:
        """As its video processor chooses, which needs torchvision."""
        if info.min_pixels or info.max_pixels:
            raise BadRow("SmolVLM2's frames have one size: leave out model.video.max_pixels, and any in the row")
        fps, most = info.sample_fps or self._sampling["fps"], info.max_frames or self._sampling["max_frames"]
        first, last = 0, info.total_frames - 1
        if not info.num_frames and info.seconds - 2 > most * fps:  # a long clip loses a second at each end
            first, last = int(info.fps), min(int(info.total_frames - info.fps), last)
        count = min(info.num_frames or max(round(fps * info.seconds), info.min_frames or 1), most)
        indices = np.unique(np.linspace(first, last, count, dtype=int))
        return FramePlan(tuple(indices.tolist()), self._fitted(info.size), self.image_processor.resample)

    def video_processor_config(self, settings: VideoSettings | None) -> dict[str, Any]:
        config = super().video_processor_config(settings) | {"video_processor_type": "SmolVLMVideoProcessor"}
        if settings is None:
            return config
        fps, most = settings.fps or self._sampling["fps"], settings.max_frames or self._sampling["max_frames"]
        sampling = {"fps": fps, "max_frames": most, "video_size": self._frame_limit}
        return config | {"video_sampling": sampling, "fps": fps, "num_frames": most, "do_sample_frames": True}

    def lay_out_video(self, video: Video) -> tuple[str, Sequence[PromptFrames]]:
        count, length = num2words(len(video.frames)), timedelta(seconds=int(video.info.seconds))
        times = (divmod(int(index / video.info.fps), 60) for index in video.indices)
        text = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        text += "".join(f"\nFrame from {minutes:02d}:{seconds:02d}:{self.image_marker}" for minutes, seconds in times)
        return f"{text}\n\n", [PromptFrames(frame, (0, 0), self._tile_tokens) for frame in video.frames]

    @property
    def _frame_limit(self) -> dict[str, int]:
        limit = self.files.video_config.get("size") or self._sampling.get("video_size")
        return {"longest_edge": (limit or self.image_processor.max_image_size)["longest_edge"]}

    def _fitted(self, size: tuple[int, int]) -> tuple[int, int]:
        """Frames are resized twice: to this, and then to a square."""
        (width, height), longest = size, self._frame_limit["longest_edge"]
        if max(size) == longest and min(size) % 2 == 0:
            return size
        shortest = int(longest / (width / height) if width >= height else longest * (width / height))
        shortest = max(shortest + shortest % 2, 1)
        return (longest, shortest) if width >= height else (shortest, longest)

    def tiles(self, image: PromptImage, **options: bool) -> Tensor:
        if not isinstance(image, PromptFrames):
            return super().tiles(image, **options)
        resample = self.image_processor.resample
        fitted = resize_frame(image.image, self._fitted(image.image.size), resample)
        tile = resize_frame(fitted, self.seen_size(image), resample)
        return self._pixels([tile], do_resize=False, do_image_splitting=False, **options)
