"""Fused GPU kernels as plain torch, with the signatures that their libraries give them.

Each reads the same weights as its kernel and computes the same function, up to rounding.
"""
