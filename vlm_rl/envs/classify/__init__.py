"""Name what an image shows, from a fixed set of labels."""

from vlm_rl.envs.classify.env import ClassifyEnv

__all__ = ["ClassifyEnv"]
