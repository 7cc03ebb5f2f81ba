"""Tasks and their rewards. Envs speak messages and images, and know nothing of models."""

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.types import Message, Reply, Task, Transition, Video

__all__ = ["BaseEnv", "EpisodeEnv", "Message", "Reply", "Task", "Transition", "Video"]
