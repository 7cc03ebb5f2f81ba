"""Sampling inside the training process."""
