"""The work that both sides are given: the same model, precision, images, prompt and token counts."""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from PIL import Image

QUESTION = "Where was this photo taken?"
NEW, SEEN, WARM_UP, PROFILED = "new images", "images seen before", "warm-up", "profiled"
MAX_REPLY_TOKENS = 2048  # when reply lengths are uneven
_SHORT_REPLY = {WARM_UP: 32, PROFILED: 256}


@dataclass(frozen=True)
class Workload:
    model: str  # a hub id or a folder
    random_weights: bool
    device: str
    dtype: str
    groups: int
    group_size: int
    new_tokens: int  # per turn; the median, if the lengths are uneven
    image_size: int
    pack_tokens: int = 4096
    baseline: str = "images-once"
    trl_micro_batch: int | None = None
    trl_liger: bool = False
    train_vision: bool = False
    gradient_checkpointing: bool = False
    length_sigma: float = 0.0  # of the log of a reply's length
    image_growth: float = 1.0  # the last group's image size, as a multiple of the first group's
    turns: int = 1
    system_tokens: int = 0
    view: str = ""  # masked, gradient or model
    schedule: tuple[str, ...] = ()  # the kind of each step: one of the four above, or an optimisation to turn off
    profile: str = ""  # the file for a profiled step
    learning_rate: float = 1e-6
    learnable: bool = False  # red and blue images with a reward to learn, instead of noise with a random one
    seed: int = 0
    frames: int = 0  # if above 0, each image becomes a video with this many frames
    plain_path: bool = False

    def rows(self) -> list[tuple[Image.Image, str]]:
        """Return an image and a label for each group of each step, plus one step for loaders that prefetch."""
        rng, rows = np.random.default_rng(0), list[tuple[Image.Image, str]]()
        sides = np.linspace(1, self.image_growth, self.groups) * self.image_size
        for kind in (*self.schedule, NEW):
            for group, side in enumerate(map(round, sides)):
                if self.learnable:
                    colour = ("red", "blue")[group % 2]
                    rows.append((Image.new("RGB", (side, side), colour), colour))
                else:
                    rows.append(rows[-self.groups] if kind == SEEN else (noise_image(rng, side), ""))
        return rows

    def clip(self, image: Image.Image) -> list[Image.Image]:
        """Make a video that pans across the image, so that no two frames are the same."""
        return [Image.fromarray(np.roll(np.asarray(image), 7 * frame, axis=1)) for frame in range(self.frames)]

    def reply_lengths(self, kind: str = NEW) -> list[int]:
        """Return each episode's reply length: evenly spaced quantiles of a log-normal, in a fixed order."""
        count = self.groups * self.group_size
        spread = (self.length_sigma * NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count))
        longest = _SHORT_REPLY.get(kind, max(MAX_REPLY_TOKENS, self.new_tokens))
        lengths = [min(max(round(self.new_tokens * math.exp(shift)), 1), longest) for shift in spread]
        return random.Random(0).sample(lengths, count)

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
        """Load transformers' processor for the baseline, with the image sizes that we use."""
        from transformers import AutoProcessor

        processor = AutoProcessor.from_pretrained(self.model)
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = self.image_size > 512
        return processor

    @property
    def max_pixels(self) -> int:
        return max(round(self.image_size * self.image_growth), 512) ** 2


def noise_image(rng: np.random.Generator, side: int) -> Image.Image:
    return Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)).resize((side, side))


def prompt_text(processor: Any) -> str:
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    return processor.apply_chat_template(question, add_generation_prompt=True)


def placeholder_ids(config: Any) -> list[int]:
    """A sampled placeholder would crash TRL's update."""
    return [id_ for id_ in (config.image_token_id, getattr(config, "video_token_id", None)) if id_ is not None]


def score(first_token: int, label: str) -> float:
    """With no label the reward is random, so no group is tied and skipped. A red image asks for an even token."""
    return float((first_token % 2 == 0) == (label == "red")) if label else random.random()
