"""How far rounding alone can move a tensor in one step.

The reference starts each step from the FSDP run's very weights, so nothing accumulates and
these bounds hold at step 200 as at step 1. They scale with the tensor, not with the model.
"""

import math
from dataclasses import dataclass

import torch

from shardcheck.record.oracle import epsilon

_FP32 = torch.finfo(torch.float32).eps
# Kernels sum in fp32, in an order that can depend on alignment and on the device.
_KERNEL = 128 * _FP32


def kernel_noise(dtype: torch.dtype) -> float:
    """A kernel's relative error. A 16-bit kernel's final rounding outweighs its fp32 sums."""
    return max(epsilon(dtype), _KERNEL) if epsilon(dtype) else 0.0


@dataclass(frozen=True)
class GradientScale:
    """The magnitudes from which the rounding error of one parameter's gradient is estimated."""

    numel: int
    norm: float
    summands: float
    """The mean norm of the ranks' unreduced gradients, which sets the error even if they cancel."""
    neighbours: float
    """The largest root mean square among the gradients of the same module."""
    model: float
    """The root mean square of all gradients."""


def gradient_tolerance(
    scale: GradientScale, ranks: int, compute: torch.dtype, reduce: torch.dtype
) -> float:
    """The distance that rounding can put between two correct versions of a reduced gradient."""
    spread = math.sqrt(scale.numel)
    # Each of the additions rounds once; past a few ranks the errors add like a random walk.
    additions = min(ranks - 1, 2 * math.sqrt(ranks))
    subnormal = torch.finfo(reduce).smallest_normal * spread
    reduction = additions * epsilon(reduce) * (scale.summands + subnormal)
    # A gradient that is truly zero, like that of an attention key's bias, is all noise, and
    # the noise has the size of the gradients beside it.
    computed = max(scale.norm, scale.summands, scale.neighbours * spread)
    return reduction + kernel_noise(compute) * computed + _FP32 * scale.model * spread


def clipping_noise(largest_numel: int) -> float:
    """The relative error of a norm that torch sums in fp32, and so of a factor made from it."""
    return _FP32 * math.sqrt(largest_numel)


def optimizer_noise(optimizer: torch.optim.Optimizer) -> float:
    """The relative error of an update, for an optimizer that computes in a coarser dtype.

    Muon sums partial products over ranks in bf16, and each of its five iterations can triple that
    rounding in the directions where the gradient is small. So only gross errors show under Muon.
    """
    muon = getattr(torch.optim, "Muon", ())  # New in torch 2.9.
    return 0.5 if isinstance(optimizer, muon) else 0.0


def update_tolerance(weight: float, update: float, dtype: torch.dtype, noise: float) -> float:
    """The distance that rounding can put between two weights updated from equal gradients.

    `weight` and `update` are norms. The terms are the weight's last bit and the optimizer's own
    arithmetic.
    """
    return epsilon(dtype) * weight + max(4 * kernel_noise(dtype), noise) * update


def last_bits(dtype: torch.dtype) -> float:
    """The relative error of one element, which weight decay and the update each round."""
    return 2 * epsilon(dtype)
