"""Lets code that was written for CUDA run on a CPU."""
