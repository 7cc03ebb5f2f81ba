"""PPO and GRPO for vision-language models."""

from vlm_rl import _compat

__version__ = "0.1.0"

_compat.install()
