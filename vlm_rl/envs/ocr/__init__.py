"""Transcribe the text in an image."""

from vlm_rl.envs.ocr.env import OcrEnv

__all__ = ["OcrEnv"]
