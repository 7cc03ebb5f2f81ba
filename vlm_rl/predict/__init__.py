"""Runs a model over a folder or a table that has no labels. See docs/after_training.md."""
