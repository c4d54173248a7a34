"""Makes the sketches of tensors, and of the shards that a rank holds of them."""

import functools
import math

import numpy as np
from torch import Tensor

from shardcheck.data.trail import Shard, Sketch
from shardcheck.oracles.reference.tolerance import kernel_noise
from shardcheck.parallel.parameters import LocalParameter
from shardcheck.record.arrays import Array, as_array
from shardcheck.record.operators import inner_tensors
from shardcheck.record.tensors import has_values

# A prime, so that the rows of a matrix do not all fall into the same few sums.
_SUMS = 61
_LARGEST = 1e30


def sketch(tensor: Tensor) -> Sketch | None:
    """Of a DTensor, it is that of the local part. None if the tensor has no values to read."""
    local = inner_tensors(tensor)[0]
    if local.numel() and not has_values(local):
        return None
    # NumPy would pin the memory, which FSDP has yet to free.
    return _project(as_array(local.detach().clone()), local)


def shard_sketch(parameter: LocalParameter, local: Tensor) -> Shard:
    """`local` has the region of the parameter that this rank holds."""
    region = parameter.region
    whole = region.shaped(np.zeros(math.prod(parameter.shape), np.float32), parameter.shape)
    if local.numel():
        part = region.of(whole)
        part[...] = as_array(local).real.reshape(part.shape)
    return region, _project(whole, local)


def is_freed(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def _project(values: Array, source: Tensor) -> Sketch:
    padded = np.zeros(math.ceil(values.size / _SUMS) * _SUMS)
    padded[: values.size] = values.real.ravel()
    nans = int(np.isnan(padded).sum())
    np.nan_to_num(padded, copy=False, posinf=_LARGEST, neginf=-_LARGEST)
    padded *= _signs(padded.size.bit_length())[: padded.size]
    sums = padded.reshape(-1, _SUMS).sum(0).tobytes()
    return Sketch(values.shape, source.numel(), sums, nans, kernel_noise(source.dtype))


@functools.cache
def _signs(bits: int) -> Array:
    return np.asarray(np.random.default_rng(0).choice(np.array([-1, 1], np.int8), 2**bits))
