"""Gymnasium envs, played from their rendered frames."""

from vlm_rl.envs.gym.env import GymEnv

__all__ = ["GymEnv"]
