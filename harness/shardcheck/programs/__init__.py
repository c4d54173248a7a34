"""What runs in a rank: a scenario's loop, or the user's own script."""
