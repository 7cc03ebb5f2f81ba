"""What survives a run: saving, resuming and pruning."""
