"""Finding things in an image, as boxes or points."""

from vlm_rl.envs.grounding.env import GroundingEnv

__all__ = ["GroundingEnv"]
