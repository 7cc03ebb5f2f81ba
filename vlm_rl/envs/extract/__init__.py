"""Read a document's fields into a JSON object."""

from vlm_rl.envs.extract.env import ExtractEnv

__all__ = ["ExtractEnv"]
