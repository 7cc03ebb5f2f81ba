"""Runs in the server's environment, so nothing here imports vlm_rl."""
