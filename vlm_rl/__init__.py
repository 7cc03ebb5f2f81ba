"""PPO and GRPO for vision-language models. docs/extending.md says what is public."""

from vlm_rl.api import Model, evaluate, load, read_episodes, train
from vlm_rl.errors import UserError
from vlm_rl.version import __version__

__all__ = ["Model", "UserError", "__version__", "evaluate", "load", "read_episodes", "train"]
