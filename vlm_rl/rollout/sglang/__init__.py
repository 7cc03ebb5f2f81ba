"""Sampling on SGLang servers. They are spoken to over HTTP, so this environment needs no SGLang."""

from vlm_rl.rollout.sglang.engine import SglangEngine

__all__ = ["SglangEngine"]
