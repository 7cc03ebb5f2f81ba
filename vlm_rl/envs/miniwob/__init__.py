"""MiniWoB++ in Chromium, and example agents that play it from screenshots."""

from vlm_rl.envs.miniwob.env import MiniWoBEnv, WebTask

__all__ = ["MiniWoBEnv", "WebTask"]
