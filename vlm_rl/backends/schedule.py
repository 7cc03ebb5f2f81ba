"""The learning-rate schedule."""

import math

from vlm_rl.settings import OptimSettings


def lr_scale(settings: OptimSettings, step: int, total_steps: int) -> float:
    """The share of the full rate at `step`, counted from 1. It has no state, so a resumed run needs none."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (total_steps - settings.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left[settings.schedule]
