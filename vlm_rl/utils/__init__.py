"""Plumbing that knows nothing of RL."""
