"""The work that both sides are given: the same model, precision, images, prompt and token counts."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

QUESTION = "Where was this photo taken?"
NEW, SEEN, WARM_UP = "new images", "images seen before", "warm-up"


@dataclass(frozen=True)
class Workload:
    model: str  # a hub id or a folder
    random_weights: bool
    device: str
    dtype: str
    groups: int
    group_size: int
    new_tokens: int
    image_size: int
    pack_tokens: int = 4096
    trl_micro_batch: int | None = None
    trl_liger: bool = False
    train_vision: bool = False
    schedule: tuple[str, ...] = ()  # the kind of each step: one of the three above, or an optimisation to turn off
    learning_rate: float = 1e-6
    learnable: bool = False  # red and blue images with a reward to learn, instead of noise with a random one
    seed: int = 0

    def rows(self) -> list[tuple[Image.Image, str]]:
        """An image and a label for each group of each step, and a step to spare for loaders that read ahead."""
        dice, side = np.random.default_rng(0), (self.image_size, self.image_size)
        rows: list[tuple[Image.Image, str]] = []
        for kind in (*self.schedule, NEW):
            for colour in (("red", "blue")[group % 2] for group in range(self.groups)):
                if self.learnable:
                    rows.append((Image.new("RGB", side, colour), colour))
                elif kind == SEEN:
                    rows.append(rows[-self.groups])
                else:
                    rows.append((Image.fromarray(dice.integers(0, 256, (16, 16, 3), dtype=np.uint8)).resize(side), ""))
        return rows

    def load_model(self) -> Any:
        import torch
        from transformers import AutoConfig, AutoModelForImageTextToText

        dtype = getattr(torch, self.dtype)
        if not self.random_weights:
            return AutoModelForImageTextToText.from_pretrained(self.model, dtype=dtype).to(self.device)
        torch.manual_seed(0)
        with torch.device(self.device):
            return AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(self.model), dtype=dtype)

    def load_processor(self) -> Any:
        """transformers' own, for the other side, set to the image sizes that we use."""
        from transformers import AutoProcessor

        processor = AutoProcessor.from_pretrained(self.model)
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = self.image_size > 512
        return processor

    @property
    def max_pixels(self) -> int:
        return max(self.image_size, 512) ** 2


def prompt_text(processor: Any) -> str:
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    return processor.apply_chat_template(question, add_generation_prompt=True)


def placeholder_ids(config: Any) -> list[int]:
    """A sampled placeholder would crash TRL's update."""
    return [id_ for id_ in (config.image_token_id, getattr(config, "video_token_id", None)) if id_ is not None]


def score(first_token: int, label: str) -> float:
    """Without a label it is random, and so never tied: no group is skipped. With one, red asks for an even token."""
    return float((first_token % 2 == 0) == (label == "red")) if label else random.random()


def our_reward(reply: Any, task: Any) -> float:
    return score(reply.token_ids[0], task.row.ground_truth)
