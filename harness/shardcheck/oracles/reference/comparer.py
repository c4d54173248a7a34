"""Compares the FSDP run's shards with the reference's unsharded tensors, and assembles shards.

Throughout, `theirs` is from the leading run and `ours` from the reference.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardcheck.data.topology import Region
from shardcheck.data.trace import Difference
from shardcheck.launch.groups import cpu_group
from shardcheck.parallel import current_topology
from shardcheck.record.arrays import Array, assign, bucketed, dot

Value = TypeVar("Value")

_NONE: Mapping[str, float] = MappingProxyType({})


class Sums(NamedTuple):
    """What one rank finds in its shard of one tensor. An all-reduce adds up each field."""

    numel: float = 0
    """The elements that were compared. Each replica counts them again."""
    holders: float = 0
    """The ranks on which the leading run has the tensor, which a gradient may not be."""
    squared: float = 0
    """The squared norm of `theirs - ours`."""
    along: float = 0
    """The dot product of `theirs - ours` with `ours`."""
    not_finite: float = 0
    """The ranks on which the leading run's shard differs and has an inf or a NaN."""
    beyond: float = 0
    """The squared norm of what is left of `theirs - ours` beyond each element's last bits."""
    mark: float = 0
    mark_squared: float = 0
    """A checksum of our whole tensor's norm, and its square, which show whether all ranks agree."""


class Measure:
    """How one tensor of the leading run differs from ours, averaged over its replicas."""

    def __init__(self, sums: Sums, replicas: float, ranks: int = 1) -> None:
        self.exists = sums.holders > 0
        self.is_identical = sums.squared == 0
        self.is_finite = not sums.not_finite
        self._squared, self._along = sums.squared / replicas, sums.along / replicas
        self._beyond = math.sqrt(sums.beyond / replicas)
        self.is_split = sums.mark**2 != sums.mark_squared * ranks
        """Whether the reference's own ranks disagree on the tensor."""

    @classmethod
    def of(cls, theirs: Array, ours: Array) -> "Measure":
        """For two whole tensors on one rank."""
        return cls(_sums(theirs, ours, exists=True, last_bits=0.0), replicas=1)

    def explained_by(self, arithmetic: float) -> float:
        """How much of the distance the elements' last bits and an error of this norm explain.

        The last bit of a large element cannot explain a difference in a small one.
        """
        if self._beyond <= arithmetic:
            return math.inf
        return math.sqrt(self._squared) - self._beyond + arithmetic

    def difference(self, norm: float, tolerance: float, size: float) -> Difference:
        """`norm` is that of our tensor; `size` is what the distance should be read against."""
        if not math.isfinite(self._squared):
            return Difference(math.inf, 0.0, size, math.nan, math.inf)
        # Least squares: theirs = (1 + excess) * ours + a residual that is orthogonal to ours.
        excess = self._along / norm**2 if norm else 0.0
        residual = math.sqrt(max(0.0, self._squared - excess * self._along))
        return Difference(math.sqrt(self._squared), tolerance, size, 1 + excess, residual)


class Comparer:
    """Every public method is a collective, which all ranks of the reference must call."""

    def __init__(self) -> None:
        self._regions: dict[str, Region] = {}
        self._is_first_holder: dict[str, bool] = {}
        self.topology = current_topology()

    def learn_regions(self, regions: Mapping[str, Region]) -> None:
        """`regions` says which part of each tensor the same rank of the leading run holds."""
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, regions, group=cpu_group())
        self._regions.update(regions)
        self.topology = replace(self.topology, regions=by_rank)
        rank = dist.get_rank()
        for name in regions:
            self._is_first_holder[name] = self.topology.first_replica(name, rank) == rank

    def is_sharded(self, name: str) -> bool:
        """Whether the leading run's ranks hold different parts of it. This is no collective."""
        return len({held.get(name) for held in self.topology.regions}) > 1

    def measure(
        self,
        theirs: Mapping[str, Array | None] | None,
        shapes: Mapping[str, tuple[int, ...]],
        ours: Callable[[str], Array | None],
        norms: Mapping[str, float] = _NONE,
        last_bits: Mapping[str, float] = _NONE,
    ) -> dict[str, Measure] | None:
        """Measures each tensor in `shapes` that the ranks' shards cover completely.

        `theirs` is None on a rank that has lost its leader, and then all ranks return None.
        `norms` should be equal on all ranks. `last_bits` is the relative rounding of an element.
        """
        # An extra first row carries that flag, which saves a collective.
        lost_row = [float(theirs is None)] * len(Sums._fields)
        rows = []
        for name in shapes:
            sums = self._measure_shard(name, theirs or {}, ours, last_bits.get(name, 0.0))
            # 16 bits, so that the sums of the squares are exact.
            mark = zlib.crc32(repr(norms.get(name, 0.0)).encode()) & 0xFFFF
            rows.append(sums._replace(mark=mark, mark_squared=mark**2))
        totals = torch.tensor([lost_row, *rows], dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=cpu_group())
        lost_row, *summed = totals.tolist()
        if any(lost_row):
            return None
        measures = {}
        for name, row in zip(shapes, summed, strict=True):
            sums, numel = Sums(*row), math.prod(shapes[name])
            if 0 < numel <= sums.numel:
                measures[name] = Measure(sums, sums.numel / numel, dist.get_world_size())
        return measures

    def _measure_shard(
        self,
        name: str,
        theirs: Mapping[str, Array | None],
        ours: Callable[[str], Array | None],
        last_bits: float,
    ) -> Sums:
        if name not in theirs or name not in self._regions:
            return Sums()
        region, their, whole = self._regions[name], theirs[name], ours(name)
        if not (size := math.prod(region.size)):
            return Sums()
        own = np.zeros(region.size, np.float32) if whole is None else region.of(whole)
        if own.size != size:
            return Sums()
        other = np.zeros_like(own) if their is None else their.reshape(own.shape)
        return _sums(other, own, their is not None, last_bits)

    def adopt(self, theirs: Mapping[str, Array | None], targets: Mapping[str, Tensor]) -> None:
        """Overwrites each target with the tensor that the leading run's shards make up.

        Each shard is written into zeros by one of its holders, so the all-reduce is exact.
        """
        by_type: dict[torch.dtype, list[str]] = {}
        for name, target in targets.items():
            is_integer = not (target.is_floating_point() or target.is_complex())
            exact = torch.int64 if is_integer else torch.promote_types(target.dtype, torch.float32)
            by_type.setdefault(exact, []).append(name)
        for dtype, names in by_type.items():
            for bucket in bucketed(names, lambda name: targets[name].numel()):
                sizes = [targets[name].numel() for name in bucket]
                flat = torch.zeros(sum(sizes), dtype=dtype, device="cpu")
                wholes = {
                    name: self._regions[name].shaped(part.numpy(), tuple(targets[name].shape))
                    for name, part in zip(bucket, flat.split(sizes), strict=True)
                }
                for name, whole in wholes.items():
                    if (shard := theirs[name]) is not None and self._is_first_holder[name]:
                        part = self._regions[name].of(whole)
                        part[...] = shard.reshape(part.shape)
                dist.all_reduce(flat, group=cpu_group())
                for name, whole in wholes.items():
                    assign(targets[name], whole)


def from_rank_zero(value: Value) -> Value:
    holder = [value]
    dist.broadcast_object_list(holder, src=0, group=cpu_group(), device=torch.device("cpu"))
    return holder[0]


def _sums(theirs: Array, ours: Array, exists: bool, last_bits: float) -> Sums:
    if np.array_equal(ours, theirs):
        return Sums(ours.size, exists)
    with np.errstate(all="ignore"):
        gap = np.subtract(theirs, ours, dtype=np.result_type(ours, theirs, np.float32))
        sums = Sums(ours.size, exists, dot(gap, gap), dot(gap, ours), not np.isfinite(theirs).all())
        if last_bits:
            beyond = np.maximum(abs(gap) - last_bits * abs(ours), 0)
            sums = sums._replace(beyond=dot(beyond, beyond))
        return sums
