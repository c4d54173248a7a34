"""Watches a training loop from outside, in one rank."""
