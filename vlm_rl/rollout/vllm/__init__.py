"""Sampling on vLLM servers."""

from vlm_rl.rollout.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
