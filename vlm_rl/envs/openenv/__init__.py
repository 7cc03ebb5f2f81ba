"""Plays an OpenEnv server."""

from vlm_rl.envs.openenv.env import OpenEnvEnv

__all__ = ["OpenEnvEnv"]
