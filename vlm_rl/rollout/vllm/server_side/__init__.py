"""What vLLM's own interpreter imports. It cannot import vlm_rl."""
