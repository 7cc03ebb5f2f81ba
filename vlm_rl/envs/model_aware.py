"""The little that an env may ask about the model: how it writes positions, and at what size it sees an image."""

from collections.abc import Iterable
from typing import Protocol

from PIL.Image import Image

from vlm_rl.envs.base import BaseEnv


class Viewer(Protocol):
    """Every model family is one."""

    @property
    def coordinates(self) -> str: ...

    def size_seen(self, image: Image) -> tuple[int, int]: ...


class ModelAwareEnv(BaseEnv):
    viewer: Viewer | None = None  # None until a model is opened

    @property
    def needs_viewer(self) -> bool:
        """Whether stored replies cannot be scored without it."""
        return True


def introduce(envs: Iterable[BaseEnv], viewer: Viewer) -> None:
    for env in envs:
        if isinstance(env, ModelAwareEnv):
            env.viewer = viewer
