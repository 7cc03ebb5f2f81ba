"""Sampling on SGLang servers."""

from vlm_rl.rollout.sglang.engine import SglangEngine

__all__ = ["SglangEngine"]
