"""The seam that knows a model's template, image layout and positions. It holds no weights."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image, fromarray
from torch import Tensor, nn

from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.families.chat import Chat
from vlm_rl.models.families.pixel_cache import PixelCache
from vlm_rl.models.ops.attention import DELEGATED
from vlm_rl.settings import VideoSettings
from vlm_rl.types import (
    FRAME_PREFIX,
    FramePlan,
    Message,
    Observation,
    Prompt,
    PromptFrames,
    PromptImage,
    Video,
    VideoInfo,
    visuals_in,
)
from vlm_rl.utils.background import results_of_all

_COORDINATES = {"qwen2_5_vl": "pixels", "gemma3": "thousandths_yx"}


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """What a model's folder holds beside its weights."""

    name: str
    config: Any
    tokenizer: Any
    chat_template: str
    image_processor: Any
    eos_token_ids: tuple[int, ...]
    video_config: Mapping[str, Any] = field(default_factory=dict)  # of the video processor, which needs torchvision
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class Tiled(PromptImage):
    """Its `image` is the processor's tiles, one under another."""

    @classmethod
    def of(cls, image: PromptImage, tiles: np.ndarray) -> "Tiled":
        return cls(fromarray(np.concatenate(tiles)), image.grid, image.num_tokens, image.digest, image.transient)

    def tiles(self, height: int) -> list[Image]:
        column = self.image
        return [column.crop((0, top, column.width, top + height)) for top in range(0, column.height, height)]


def kv_shape(text_config: Any) -> tuple[int, int, int]:
    """Of one token's keys: layers, heads and head size."""
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    return text_config.num_hidden_layers, text_config.num_key_value_heads, head_size


def digest_of(*images: Image) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for image in images:
        digest.update(repr(image.size).encode())
        digest.update(_rgb(image).tobytes())  # so that a palette counts
    return digest.hexdigest()


def within_pixels(image: Image, max_pixels: int | None) -> Image:
    if max_pixels and (scale := (max_pixels / (image.width * image.height)) ** 0.5) < 1:
        return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    return image


def _rgb(image: Image) -> Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def with_digests(prompt: Prompt) -> Prompt:
    def identified(item: PromptImage) -> PromptImage:
        item = replace(item, image=_rgb(item.image))
        if not isinstance(item, PromptFrames):
            return replace(item, digest=digest_of(item.image))
        # The same frames are resized to another grid in a longer clip.
        digest = "{}{}-{}x{}".format(FRAME_PREFIX, digest_of(item.image, *item.others), *item.grid)
        return replace(item, others=tuple(map(_rgb, item.others)), digest=digest)

    return replace(prompt, images=tuple(map(identified, prompt.images)))


class ModelFamily(ABC):
    image_processor_class: ClassVar[Any] = None  # None: the folder's own, in its PIL version
    video_marker: str | None = None  # what the template writes for a video. None: the family reads none
    trained_keep_images: int | None = None  # the `sampling.keep_images` that its checkpoint stores

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.image_processor = files.image_processor
        self.text_config = files.config.get_text_config()
        self.image_token_id: int = files.config.image_token_id
        video_token_id = getattr(files.config, "video_token_id", None)
        self.placeholder_ids = [id_ for id_ in (self.image_token_id, video_token_id) if id_ is not None]
        self.chat = Chat(files.tokenizer, files.chat_template, self.placeholder_ids, files.chat_template_kwargs)
        # What the template writes for an image.
        self.image_marker: str = self.chat.tokenizer.convert_ids_to_tokens(self.image_token_id)
        self.context_length: int = getattr(self.text_config, "max_position_embeddings", 1 << 20)

        separator = self.chat.continuation((Message("user", ("?",)),), self.chat.encode)
        ends = [id_ for id_ in separator[:1] if id_ in self.chat.control_ids] + list(files.eos_token_ids)
        if not ends:
            raise UserError(f"{files.name} has no end-of-turn token: set eos_token_id in its generation_config.json")
        self.end_of_turn_id = ends[0]
        self.stop_ids = frozenset(ends)

    @cached_property
    def coordinates(self) -> str:
        """How it writes boxes and points: one of `envs.grounding.coordinates.CONVENTIONS`. A subclass may set it."""
        return _COORDINATES.get(self.files.config.model_type, "thousandths")

    def render(self, messages: Observation) -> Prompt:
        return with_digests(self._tokens(messages, opening=True))

    def render_next(self, last_token: int, messages: Observation) -> Prompt:
        """What follows a reply. History is appended to, never tokenised again."""
        prompt = with_digests(self.lay_out_next(messages))
        return replace(prompt, token_ids=prompt.token_ids[1:]) if prompt.token_ids[0] == last_token else prompt

    def render_reply(self, text: str) -> tuple[int, ...]:
        return (*self.chat.reply(text), self.end_of_turn_id)

    def lay_out_prompt(self, messages: Observation) -> Prompt:
        """`render(messages)` before `with_digests`. On the fast path it reads no pixel."""
        return self._tokens(messages, opening=True)

    def lay_out_next(self, messages: Observation) -> Prompt:
        """As `lay_out_prompt`, of all that lies between two replies."""
        return self._tokens(messages, opening=False)

    def image_window(self, keep_images: int | None) -> int | None:
        """What `sampling.keep_images` comes to for this model. None keeps every image."""
        chosen = self.trained_keep_images if keep_images is None else keep_images
        return None if chosen == -1 else chosen

    def seen_size(self, image: PromptImage) -> tuple[int, int]:
        """Its width and height in pixels, as the model is given it."""
        return image.image.size

    def size_seen(self, image: Image) -> tuple[int, int]:
        return self.seen_size(self.lay_out(image))

    def shrunk(self, image: PromptImage) -> PromptImage:
        """For sending to another rank: exactly the same input to the model, in fewer pixels if that can be."""
        return image

    def plan_video(self, info: VideoInfo) -> FramePlan:
        """Which frames to decode. A family that reads video has this, `lay_out_video` and `video_marker`."""
        raise self._without_video()

    def lay_out_video(self, video: Video) -> tuple[str, Sequence[PromptFrames]]:
        """The text that stands for a video, and the frames for each `image_marker` in it. It reads no pixel."""
        raise self._without_video()

    def video_processor_config(self, settings: VideoSettings | None) -> dict[str, Any]:
        """For an export: that of a video processor which samples and resizes as `settings` say. None: the base's."""
        return {key: value for key, value in self.files.video_config.items() if key != "image_processor_type"}

    def _without_video(self) -> UserError:
        return UserError(
            f"the data has video, and {self.files.name} reads none here: choose a Qwen model or SmolVLM2 on the fast "
            "path, or give the frames as images"
        )

    def _tokens(self, messages: Observation, opening: bool) -> Prompt:
        images, video_texts = list[PromptImage](), []
        for part in visuals_in(messages):
            if isinstance(part, Video):
                text, frames = self.lay_out_video(part)
                video_texts.append(text)
                images += frames
            else:
                images.append(self.lay_out(part))

        def tokenize(text: str) -> list[int]:
            first, *rest = text.split(self.video_marker) if video_texts else [text]
            if len(rest) != len(video_texts):
                raise BadRow("the model's chat template leaves out a video: put the videos in a user message")
            return self.tokenize(first + "".join(map(str.__add__, video_texts, rest)), images, opening)

        token_ids = (self.chat.opening if opening else self.chat.continuation)(messages, tokenize)
        if sum(map(token_ids.count, set(self.placeholder_ids))) != sum(image.num_tokens for image in images):
            raise BadRow("the model's chat template leaves out an image: put the images in a user message")
        return Prompt(tuple(token_ids), tuple(images))

    @abstractmethod
    def limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """Apply `model.min_pixels` and `model.max_pixels` to the image processor."""

    @abstractmethod
    def lay_out(self, image: Image) -> PromptImage:
        """The grid and token count of an image."""

    @abstractmethod
    def tokenize(self, text: str, images: Sequence[PromptImage], opening: bool) -> list[int]:
        """Tokenise rendered text, each image's one placeholder expanded."""


class FastFamily(ModelFamily):
    """A family whose decoder can run on packs. Its layouts follow from an image's size alone."""

    cpu_batch_tokens = 1  # in one call of `encode_images`. Alone, an image's activations may fit the CPU's cache

    processor_limits_pixels = True  # whether all that `limit_pixels` does is stored with the image processor
    images_see_both_ways = False  # whether an image's tokens attend to its later ones too
    has_llama_layers = False  # then they are decoded without transformers' code, and Megatron can hold them
    recurrent_kinds: ClassVar[tuple[str, ...]] = ()  # of `layer_types`: those that `take_over_attention` gives `recur`
    state_bytes = 0  # of one sequence, in all its recurrent layers
    sglang_refusal: str | None = "this family has not been tested against the real server"
    vllm_refusal: str | None = sglang_refusal

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.pixel_cache = PixelCache()

    @property
    def layer_kinds(self) -> Sequence[str]:
        config = self.text_config
        return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers

    @property
    def is_llama(self) -> bool:
        """Whether every layer is one of `has_llama_layers`, with full causal attention."""
        return self.has_llama_layers and set(self.layer_kinds) == {"full_attention"} and not self.images_see_both_ways

    @property
    def recurrent_layers(self) -> list[int]:
        return [depth for depth, kind in enumerate(self.layer_kinds) if kind in self.recurrent_kinds]

    def check_layers(self, model: Any = None) -> None:
        """A layer that mixes tokens in a way of its own would let a group's replies see one another."""
        unknown = set(self.layer_kinds) - {"full_attention", "sliding_attention", *self.recurrent_kinds}
        for depth, layer in enumerate(model.get_decoder().layers) if model else ():
            if depth not in self.recurrent_layers and any(isinstance(one, nn.Conv1d) for one in layer.modules()):
                unknown.add("convolution")
        if unknown:
            raise UserError(
                f"{self.files.name} has {min(unknown)} layers, which the family {type(self).__name__} does not know, "
                "so a group's replies would see one another: set model.family=plain, or to a family that does"
            )

    def take_over_attention(self, model: Any) -> None:
        """Make every layer mix tokens through the `attend` that it is called with, and in no other way."""
        model.set_attn_implementation({"text_config": DELEGATED})
        # Dynamic RoPE is plain RoPE within the context length. Its check of that on the host would break CUDA graphs.
        if getattr(rotary := getattr(model.get_decoder(), "rotary_emb", None), "rope_type", None) == "dynamic":
            rotary.rope_type = "default"  # type: ignore[union-attr]

    def tokenize(self, text: str, images: Sequence[PromptImage], opening: bool) -> list[int]:
        placeholder = self.chat.tokenizer.convert_ids_to_tokens(self.image_token_id)
        first, *rest = text.split(self.image_marker)
        spans = (self.image_text(image, placeholder) + after for image, after in zip(images, rest, strict=False))
        return self.chat.encode(first + "".join(spans))

    def positions(self, prompt: Prompt, start: int) -> np.ndarray:
        """Rotary positions, [axes, tokens]. What follows goes on from their maximum + 1."""
        return np.arange(start, start + len(prompt))[None]

    def rotary_input(self, positions: Tensor) -> Tensor:
        """[axes, tokens] in the shape that the model's rotary embedding takes."""
        return positions

    def rotary(self, decoder: Any, hidden: Tensor, positions: Tensor) -> Sequence[Any]:
        """Each layer's `position_embeddings`."""
        return [decoder.rotary_emb(hidden, self.rotary_input(positions))] * len(decoder.layers)

    def preprocess(self, image: PromptImage) -> Tensor:
        """The image processor's output as bytes, [pieces, 3, ...], not yet normalised. `tower_input` needs it."""
        raise NotImplementedError

    def preprocess_ahead(self, messages: Observation, is_needed: Callable[[PromptImage], bool]) -> None:
        """For another thread, so that `tower_input` finds the work done."""
        if type(self).preprocess is FastFamily.preprocess or self.pixel_cache.is_full:
            return
        for part in visuals_in(messages):
            laid_out = self.lay_out_video(part)[1] if isinstance(part, Video) else [self.lay_out(part)]
            for image in filter(is_needed, with_digests(Prompt((), tuple(laid_out))).images):
                self._preprocessed(image, image.image if isinstance(part, Video) else part)

    def tower_input(self, images: Sequence[PromptImage], device: torch.device) -> Tensor:
        """Every image's pieces, normalised. They travel as bytes, which are a quarter of the size."""
        parts = results_of_all([partial(self._preprocessed, one, one.image) for one in images], torch.get_num_threads())
        pixels, processor = torch.cat([part.to(device) for part in parts]).contiguous().float(), self.image_processor
        if processor.do_rescale:
            pixels *= processor.rescale_factor
        if processor.do_normalize:
            mean, std = (pixels.new_tensor(one).view(-1, 1) for one in (processor.image_mean, processor.image_std))
            pixels.view(len(pixels), 3, -1).sub_(mean).div_(std)
        return pixels

    def _preprocessed(self, image: PromptImage, source: Image) -> Tensor:
        if (pixels := self.pixel_cache.get(image)) is None:
            pixels = self.preprocess(image)
        self.pixel_cache.put(image, pixels, source)
        return pixels

    @abstractmethod
    def image_text(self, image: PromptImage, placeholder: str) -> str:
        """The text that stands for an image."""

    @abstractmethod
    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        """[tokens, levels, hidden] for each image. Level 0 is the embedding; level n is added after layer n."""
