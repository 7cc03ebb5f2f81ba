"""Try your own loss, advantage, reward, env or model family on a tiny model, in seconds."""

from vlm_rl.testing.families import check_family
from vlm_rl.testing.trials import Trial, try_advantage, try_env, try_loss, try_reward

__all__ = ["Trial", "check_family", "try_advantage", "try_env", "try_loss", "try_reward"]
