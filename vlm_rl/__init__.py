"""PPO and GRPO for vision-language models. docs/extending.md says what is public."""

from vlm_rl import _compat

_compat.install()  # before any module that it adds names to

from vlm_rl.api import Model, evaluate, load, train  # noqa: E402
from vlm_rl.errors import UserError  # noqa: E402

__all__ = ["Model", "UserError", "evaluate", "load", "train"]
__version__ = "0.1.0"
