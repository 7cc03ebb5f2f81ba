"""Attention, log-probs and kernels."""
