"""Reads a number that a program passes to torch."""

from numbers import Real

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardcheck.parallel.parameters import local_part
from shardcheck.record.arrays import as_array


def as_number(value: object) -> float | None:
    """None for anything else, and for a DTensor whose value only a collective would give."""
    if isinstance(value, DTensor) and not all(each.is_replicate() for each in value.placements):
        return None
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = as_array(local_part(value))
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None
