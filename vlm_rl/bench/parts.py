"""What the benchmark can measure."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class BenchmarkPart(NamedTuple):
    about: str
    load: Mapping[str, Any] = {}  # how its workload differs from the device's default
    has_baseline: bool = False
    gpu_seconds: float = 70  # for each side, with its start
    is_large: bool = False  # the two sides need over 20 GB together
    beside_plain_path: bool = False
    repeats: str = ""  # the part whose images this one sees again. A baseline keeps no features, so it runs only there


DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "groups": 2, "group_size": 8, "new_tokens": 32},
    "cuda": {"model": "qwen2.5-vl-3b", "groups": 16, "group_size": 5, "new_tokens": 256},
}
_VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_GEO3K = {"groups": 32, "group_size": 5, "new_tokens": 350, "length_sigma": 0.7, "image_size": 476}
_GEO3K |= {"image_growth": 1.35, "pack_tokens": 16384, "gradient_checkpointing": True}
_DOCUMENT = {"groups": 1, "new_tokens": 16, "image_tokens": 1024}

BASELINES = {
    "images-once": "each distinct image is encoded once in a pass",
    "stock": "each row's copy of an image is encoded",
    "unsloth": "TRL with Unsloth's patches, which you install yourself",
}

PARTS = {
    "geo3k": BenchmarkPart(
        "Geo3K's shape: prompts of 300 to 600 tokens, log-normal replies of median 350", _GEO3K, True, 160
    ),
    "step": BenchmarkPart("a step on new images", has_baseline=True),
    "seen": BenchmarkPart("a step on images seen before", repeats="step"),
    "document": BenchmarkPart(
        "a page or screen of about 1,000 image tokens, and short replies", _DOCUMENT, has_baseline=True, is_large=True
    ),
    "document_seen": BenchmarkPart("that step on images seen before", _DOCUMENT, repeats="document"),
    "long": BenchmarkPart("replies of 256 tokens", {"new_tokens": 256}, has_baseline=True, is_large=True),
    "tower": BenchmarkPart("a trained vision tower", {"train_vision": True}, has_baseline=True, is_large=True),
    "uneven": BenchmarkPart("log-normal replies of median 200", {"new_tokens": 200, "length_sigma": 0.7}),
    "turns": BenchmarkPart("eight turns, with a cached image each", {"turns": 8, "new_tokens": 32, "group_size": 4}),
    "system": BenchmarkPart(
        "a system prompt of 500 tokens, and eight groups per pack",
        {"system_tokens": 500, "groups": 8, "new_tokens": 32, "pack_tokens": 8192},
    ),
    "view": BenchmarkPart("PAPO's view of masked images, beside the same step without it", {"view": "masked"}),
    "view_gradient": BenchmarkPart("that view with a gradient", {"view": "gradient"}),
    "view_model": BenchmarkPart("a view by a second copy of the model, as a teacher", {"view": "model"}),
    **{
        name: BenchmarkPart(
            f"{about}, beside our plain path",
            {"model": f"{name}-small", "groups": 1, "image_size": 448},
            beside_plain_path=True,
        )
        for name, about in {
            "qwen3.5": "Qwen3.5's layers",
            "internvl": "InternVL's layers",
            "gemma3": "Gemma 3's layers",
        }.items()
    },
    "video": BenchmarkPart("a clip of 8 frames", {"model": _VIDEO_MODEL, "frames": 8, "groups": 1}, has_baseline=True),
    "ablations": BenchmarkPart("a step without each optimisation", gpu_seconds=150),
    "sampling": BenchmarkPart("one reply and one group, beside generate"),
    "learning": BenchmarkPart("reward curves of a tiny model, beside TRL's", gpu_seconds=200),
}
DEFAULT_PARTS = {
    "cpu": ["step", "seen", "ablations", "sampling"],
    "cuda": ["geo3k", "step", "turns", "sampling", "ablations"],
}
