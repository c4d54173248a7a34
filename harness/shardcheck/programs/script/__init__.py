"""Runs an unmodified training script as the program under check."""
