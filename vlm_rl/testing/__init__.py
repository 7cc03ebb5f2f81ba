"""Try your own loss, advantage, reward or env on a tiny model, in seconds."""

from vlm_rl.testing.trials import Trial, try_advantage, try_env, try_loss, try_reward

__all__ = ["Trial", "try_advantage", "try_env", "try_loss", "try_reward"]
