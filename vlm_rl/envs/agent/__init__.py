"""Any agent that calls an OpenAI-compatible endpoint, trained as it is."""

from vlm_rl.envs.agent.env import AgentEnv, Endpoint
from vlm_rl.envs.agent.images import image_part

__all__ = ["AgentEnv", "Endpoint", "image_part"]
