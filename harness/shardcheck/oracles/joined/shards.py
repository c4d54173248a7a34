"""Places each rank's shards in the parameters of the one process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardcheck.data.topology import Region
from shardcheck.record.arrays import Array


class CannotJoin(Exception):
    """The message says why."""


@dataclass
class Shard:
    """One rank's part of a parameter."""

    shape: tuple[int, ...]
    """That of the parameter as the rank knows it, which a script may have cut by hand."""
    region: Region
    weight: Array
    gradient: Array | None = None


def empty_whole(region: Region, shape: tuple[int, ...], like: Array) -> Array:
    """An unsharded tensor of zeros, of which `region.of` gives a view."""
    return region.shaped(np.zeros(int(np.prod(shape)), like.dtype), shape)


def locate(name: str, shard: Shard, own: Array) -> Shard:
    """Gives a shard that was cut by hand its region. `own` is the one process's first weight.

    Nothing records where such a shard belongs, so it is found by its values.
    """
    if shard.shape == own.shape:
        return shard
    if shard.weight.shape == shard.shape and len(shard.shape) == own.ndim:
        for dim, size in enumerate(shard.shape):
            starts = [
                tuple(at if axis == dim else 0 for axis in range(own.ndim))
                for at in range(0, own.shape[dim], size or 1)
            ]
            regions = [Region(start, shard.shape) for start in starts]
            found = [each for each in regions if np.array_equal(each.of(own), shard.weight)]
            if len(found) == 1:
                return Shard(own.shape, found[0], shard.weight, shard.gradient)
    raise CannotJoin(f"{name} has another shape in one process, and its parts cannot be placed")


def assemble(name: str, shards: Sequence[Shard]) -> Array:
    first = shards[0]
    whole = empty_whole(first.region, first.shape, first.weight)
    is_filled = empty_whole(first.region, first.shape, np.zeros(0, bool))
    for shard in shards:
        part, filled = shard.region.of(whole), shard.region.of(is_filled)
        values = shard.weight.reshape(part.shape)
        if not np.array_equal(part[filled], values[filled]):
            raise CannotJoin(f"the ranks start with different values of {name}")
        part[...], filled[...] = values, True
    if not is_filled.all():
        raise CannotJoin(f"the ranks hold only a part of {name}")
    return whole
