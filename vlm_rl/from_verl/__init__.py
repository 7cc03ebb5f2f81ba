"""Turns a launch script for verl into a recipe that means the same, without running the script."""
