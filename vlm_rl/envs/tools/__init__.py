"""Questions that the model may answer with the help of Python functions."""

from vlm_rl.envs.tools.builtin import zoom
from vlm_rl.envs.tools.env import ToolsEnv

__all__ = ["ToolsEnv", "zoom"]
