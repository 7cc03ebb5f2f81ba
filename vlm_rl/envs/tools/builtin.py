"""Tools that come with the project."""

from typing import Annotated

from PIL.Image import Image
from pydantic import Field

from vlm_rl.envs.zoom.crops import crop
from vlm_rl.types import Task

CROP_SIZE = 1024

Edge = Annotated[float, Field(ge=0, le=1000)]


def zoom(task: Task, left: Edge, top: Edge, right: Edge, bottom: Edge, image: int = 1) -> Image:
    """Look closer at a part of an image. Its edges run from 0 to 1000.

    Args:
        image: Which of the question's images, counted from 1.
    """
    if not 1 <= image <= len(images := task.row.images):
        raise ValueError(f"the question has {len(images)} image(s)")
    if right <= left or bottom <= top:
        raise ValueError("right must be above left, and bottom above top")
    return crop(images[image - 1], (left, top, right, bottom), CROP_SIZE)
