"""Takes the fingerprints of tensors, and of the shards that a rank holds of them."""

import functools
import math
import zlib

import numpy as np
import torch
from torch import Tensor

from shardcheck.data.fingerprints import POSITIONS, Fingerprint
from shardcheck.data.topology import Region
from shardcheck.record.arrays import Array, as_array, dot
from shardcheck.record.oracle import epsilon

# Multiples of the golden ratio spread evenly, and do not fall into one column as a stride can.
_FRACTIONS = np.arange(POSITIONS) * (1 + math.sqrt(5)) / 2 % 1


def fingerprint(
    local: Tensor, shape: tuple[int, ...] | None = None, region: Region | None = None
) -> Fingerprint:
    """`local` is that `region` of a tensor of that `shape`. By default it is a whole tensor."""
    shape = tuple(local.shape) if shape is None else shape
    flat, values = as_array(local).ravel(), np.zeros(POSITIONS)
    if flat.size == math.prod(shape) and not (region and region.order):
        region = None
    if flat.size:
        inside, offsets = _positions_in(shape, region)
        values[inside] += flat[offsets].real  # Adding turns -0.0 into 0.0, as joining does.
    with np.errstate(all="ignore"):
        squares = dot(flat, flat)
    digest = zlib.crc32(glimpse(local))
    return Fingerprint(
        shape, region, flat.size, squares, values.tobytes(), digest, epsilon(local.dtype)
    )


def glimpse(local: Tensor) -> bytes:
    """Evenly spaced elements, as doubles. It does not read the others."""
    spaced = local.detach().reshape(-1)[:: (local.numel() // POSITIONS) | 1]
    # A copy, since NumPy would pin memory that FSDP has yet to free.
    return spaced.real.to("cpu", torch.float64, copy=True).numpy().tobytes()


@functools.cache
def _positions_in(shape: tuple[int, ...], region: Region | None) -> tuple[Array, Array]:
    """Which of the positions lie in the region, and where in its flattened elements they do."""
    flat = (_FRACTIONS * math.prod(shape)).astype(np.int64)
    if region is None:
        return np.ones(POSITIONS, bool), flat
    index = np.array(np.unravel_index(flat, shape))
    if region.flat:
        order = list(region.order or range(len(shape)))
        index = np.array([np.ravel_multi_index(tuple(index[order]), [shape[at] for at in order])])
    index -= np.array(region.start)[:, None]
    inside: Array = np.asarray(((index >= 0) & (index < np.array(region.size)[:, None])).all(0))
    return inside, np.asarray(np.ravel_multi_index(tuple(index[:, inside]), region.size))
