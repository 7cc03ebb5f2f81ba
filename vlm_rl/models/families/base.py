"""The seam that knows a model's template, image layout and positions. It holds no weights."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.families.chat import Chat
from vlm_rl.models.ops.attention import DELEGATED
from vlm_rl.types import Message, Observation, Prompt, PromptImage, images_in


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """What a model's folder holds beside its weights."""

    name: str
    config: Any
    tokenizer: Any
    chat_template: str
    image_processor: Any
    eos_token_ids: tuple[int, ...]


def kv_shape(text_config: Any) -> tuple[int, int, int]:
    """Of one token's keys: layers, heads and head size."""
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    return text_config.num_hidden_layers, text_config.num_key_value_heads, head_size


def _with_digests(prompt: Prompt) -> Prompt:
    def identified(item: PromptImage) -> PromptImage:
        image = item.image.convert("RGB") if item.image.mode != "RGB" else item.image  # so that a palette counts
        digest = hashlib.blake2b(repr(image.size).encode(), digest_size=16)
        digest.update(image.tobytes())
        return replace(item, image=image, digest=digest.hexdigest())

    return replace(prompt, images=tuple(map(identified, prompt.images)))


class ModelFamily(ABC):
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.image_processor = files.image_processor
        self.text_config = files.config.get_text_config()
        self.image_token_id: int = files.config.image_token_id
        video_token_id = getattr(files.config, "video_token_id", None)
        self.placeholder_ids = [id_ for id_ in (self.image_token_id, video_token_id) if id_ is not None]
        self.chat = Chat(files.tokenizer, files.chat_template, self.placeholder_ids)
        self.context_length: int = getattr(self.text_config, "max_position_embeddings", 1 << 20)

        separator = self.chat.continuation((Message("user", ("?",)),), self.chat.encode)
        ends = [id_ for id_ in separator[:1] if id_ in self.chat.control_ids] + list(files.eos_token_ids)
        if not ends:
            raise UserError(f"{files.name} has no end-of-turn token: set eos_token_id in its generation_config.json")
        self.end_of_turn_id = ends[0]
        self.stop_ids = frozenset(ends)

    def render(self, messages: Observation) -> Prompt:
        return _with_digests(self._tokens(messages, opening=True))

    def render_next(self, last_token: int, messages: Observation) -> Prompt:
        """What follows a reply. History is appended to, never tokenised again."""
        prompt = _with_digests(self._tokens(messages, opening=False))
        return replace(prompt, token_ids=prompt.token_ids[1:]) if prompt.token_ids[0] == last_token else prompt

    def render_reply(self, text: str) -> tuple[int, ...]:
        return (*self.chat.reply(text), self.end_of_turn_id)

    def count_tokens(self, messages: Observation) -> int:
        """The length of `render(messages)`. On the fast path it reads no pixel."""
        return len(self._tokens(messages, opening=True))

    def seen_size(self, image: PromptImage) -> tuple[int, int]:
        """Its width and height in pixels, as the model is given it."""
        return image.image.size

    def shrunk(self, image: PromptImage) -> PromptImage:
        """For sending to another rank: exactly the same input to the model, in fewer pixels if that can be."""
        return image

    def _tokens(self, messages: Observation, opening: bool) -> Prompt:
        images = tuple(map(self.lay_out, images_in(messages)))
        render = self.chat.opening if opening else self.chat.continuation
        token_ids = render(messages, lambda text: self.tokenize(text, images, opening))
        if token_ids.count(self.image_token_id) != sum(image.num_tokens for image in images):
            raise BadRow("the model's chat template leaves out an image: put the images in a user message")
        return Prompt(tuple(token_ids), images)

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

    def take_over_attention(self, model: Any) -> None:
        model.set_attn_implementation({"text_config": DELEGATED})

    def tokenize(self, text: str, images: Sequence[PromptImage], opening: bool) -> list[int]:
        placeholder = self.chat.tokenizer.convert_ids_to_tokens(self.image_token_id)
        first, *rest = text.split(placeholder)
        spans = (self.image_text(image, placeholder) + after for image, after in zip(images, rest, strict=False))
        return self.chat.encode(first + "".join(spans))

    def positions(self, prompt: Prompt, start: int) -> np.ndarray:
        """Rotary positions, [axes, tokens]. What follows goes on from their maximum + 1."""
        return np.arange(start, start + len(prompt))[None]

    def rotary_input(self, positions: Tensor) -> Tensor:
        """[axes, tokens] in the shape that the model's rotary embedding takes."""
        return positions

    @abstractmethod
    def image_text(self, image: PromptImage, placeholder: str) -> str:
        """The text that stands for an image."""

    @abstractmethod
    def encode_images(self, model: Any, images: Sequence[PromptImage]) -> list[Tensor]:
        """[tokens, levels, hidden] for each image. Level 0 is the embedding; level n is added after layer n."""
