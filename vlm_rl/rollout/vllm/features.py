"""Turns a prompt's images and videos into the tensors that vLLM's vision towers take, bypassing its processor."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgpack
import torch
from torch import Tensor

from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.families.gemma3 import Gemma3
from vlm_rl.models.families.internvl import InternVL
from vlm_rl.models.families.qwen_vl import QwenVL
from vlm_rl.models.families.smolvlm import SmolVLM
from vlm_rl.types import Prompt, PromptFrames, PromptImage

_RAW_BYTES = 3  # vLLM's msgpack extension for a tensor's memory
Item = tuple[PromptImage, ...]  # what vLLM counts as one image or video


class Features:
    """The prompts of one request share this object, so each image or video is prepared once."""

    def __init__(self, family: ModelFamily, dtype: torch.dtype) -> None:
        self._family, self._dtype, self._packed = family, dtype, cache(self._pack)

    def of(self, prompt: Prompt) -> dict[str, Any]:
        features: dict[str, Any] = {key: defaultdict(list) for key in ("mm_hashes", "mm_placeholders", "kwargs_data")}
        for item, places in self._items(prompt):
            is_clip = isinstance(self._family, QwenVL) and isinstance(item[0], PromptFrames)
            modality, (data, digest) = "video" if is_clip else "image", self._packed(item)
            with_start = is_clip and getattr(self._family, "writes_times", False)  # then vLLM looks for that token
            span, filled = range(places[0] - with_start, places[-1] + 1), set(places)
            is_embed = None if len(span) == len(filled) else [place in filled for place in span]
            features["mm_placeholders"][modality].append(
                {"offset": span.start, "length": len(span), "is_embed": is_embed}
            )
            features["mm_hashes"][modality].append(digest)
            features["kwargs_data"][modality].append(data)
        return features

    def _items(self, prompt: Prompt) -> Iterator[tuple[Item, list[int]]]:
        """Yield each item with its placeholder positions. Frame pairs with no text between them are one video."""
        placeholders = (place for place, id_ in enumerate(prompt.token_ids) if id_ in self._family.placeholder_ids)
        item: Item = ()
        places: list[int] = []
        for image in prompt.images:
            own = [next(placeholders) for _ in range(image.num_tokens)]
            if item and own[0] > places[-1] + 1:
                yield item, places
                item, places = (), []
            item, places = (*item, image), places + own
        yield item, places

    def _pack(self, item: Item) -> tuple[str, str]:
        packed = msgpack.packb(self._fields(item))
        return base64.b64encode(packed).decode(), hashlib.sha256(packed).hexdigest()

    def _fields(self, item: Item) -> dict[str, Any]:
        family = self._family
        if isinstance(family, SmolVLM):
            tiles = family.tiles(item[0])
            return {
                "pixel_values": _rows(tiles.to(self._dtype)),
                "pixel_attention_mask": _rows(torch.ones_like(tiles[:, 0], dtype=torch.bool)),
                "num_patches": _one(torch.tensor(len(tiles))),
            }
        if isinstance(family, InternVL):
            tiles = family.tiles(item[0])
            return {
                "pixel_values": _rows(tiles.to(self._dtype)),
                "image_num_patches": _one(torch.tensor(len(tiles))),
                "image_token_id": _one(torch.tensor(family.image_token_id)),
            }
        if isinstance(family, Gemma3):
            square = family.pixels(item, do_rescale=False, do_normalize=False)  # its tower does both
            return {"pixel_values": _rows(square.byte()), "num_patches": _one(torch.tensor(1))}
        assert isinstance(family, QwenVL)
        patches, grids = family.patches(item, do_rescale=False, do_normalize=False)  # its Qwen towers do both
        pixels, grid = _rows(patches.byte()), _one(torch.tensor([len(item), *grids[0, 1:]]))
        if not isinstance(item[0], PromptFrames):
            return {"pixel_values": pixels, "image_grid_thw": grid}
        fields = {"pixel_values_videos": pixels, "video_grid_thw": grid}
        if family.files.config.model_type == "qwen2_5_vl":
            seconds = _time_step(item) / family.files.config.vision_config.tokens_per_second
            fields["second_per_grid_ts"] = _one(torch.tensor(seconds, dtype=torch.float64))
        return fields


def _time_step(clip: Any) -> float:
    """vLLM puts pair n at floor(n * step). This is the middle of the steps that give the pairs their own times."""
    later = list(enumerate(clip))[1:]
    least = max((pair.time / number for number, pair in later), default=1.0)
    return (least + min(((pair.time + 1) / number for number, pair in later), default=1.0)) / 2


def _rows(tensor: Tensor) -> dict[str, Any]:
    """Encode a field that vLLM concatenates across items."""
    return {"data": _tensor(tensor), "field": ["flat", {"slices": [[0, len(tensor), None]]}]}


def _one(tensor: Tensor) -> dict[str, Any]:
    """Encode a field that vLLM stacks across items."""
    return {"data": _tensor(tensor), "field": ["batched", {"keep_on_cpu": True}]}


def _tensor(tensor: Tensor) -> list[Any]:
    memory = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), msgpack.ExtType(_RAW_BYTES, memory)]
