"""Lets code that was written for CUDA run on a CPU, or on fewer GPUs than it expects."""
