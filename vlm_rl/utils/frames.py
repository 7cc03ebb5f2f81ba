"""Resizing a video's frame as transformers does. It has no PIL processors for video, and torch rounds otherwise."""

import numpy as np
from PIL import Image

_MODES = {
    Image.Resampling.LANCZOS: "lanczos",
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}


def resize_frame(frame: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    if frame.size == size:
        return frame
    import torch

    mode = _MODES.get(Image.Resampling(resample), "bicubic")
    if mode == "lanczos" and torch.__version__ < "2.12":  # which brought it
        mode = "bicubic"
    pixels = torch.from_numpy(np.array(frame.convert("RGB")))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(pixels, size[::-1], mode=mode, antialias=True)
    return Image.fromarray(resized[0].permute(1, 2, 0).contiguous().numpy())
