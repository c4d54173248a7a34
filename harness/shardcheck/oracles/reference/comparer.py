"""Compares the FSDP run's shards with the reference's unsharded tensors, and assembles shards.

Throughout, `theirs` is from the leading run and `ours` from the reference.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardcheck.data.topology import Region
from shardcheck.data.trace import Difference
from shardcheck.launch.groups import cpu_group
from shardcheck.parallel import current_topology
from shardcheck.record.arrays import Array, assign, bucketed, dot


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


class Measure:
    """How one tensor of the leading run differs from ours, averaged over its replicas."""

    def __init__(self, sums: Sums, replicas: float) -> None:
        self.exists = sums.holders > 0
        self.is_identical = sums.squared == 0
        self.is_finite = not sums.not_finite
        self._squared, self._along = sums.squared / replicas, sums.along / replicas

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

    def measure(
        self,
        theirs: Mapping[str, Array | None] | None,
        shapes: Mapping[str, tuple[int, ...]],
        ours: Callable[[str], Array | None],
    ) -> dict[str, Measure] | None:
        """Measures each tensor in `shapes` that the ranks' shards cover completely.

        `theirs` is None on a rank that has lost its leader, and then all ranks return None.
        """
        # An extra first row carries that flag, which saves a collective.
        lost_row = [float(theirs is None)] * len(Sums._fields)
        rows = [self._measure_shard(name, theirs or {}, ours) for name in shapes]
        totals = torch.tensor([lost_row, *rows], dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=cpu_group())
        lost_row, *summed = totals.tolist()
        if any(lost_row):
            return None
        measures = {}
        for name, row in zip(shapes, summed, strict=True):
            sums, numel = Sums(*row), math.prod(shapes[name])
            if 0 < numel <= sums.numel:
                measures[name] = Measure(sums, replicas=sums.numel / numel)
        return measures

    def _measure_shard(
        self, name: str, theirs: Mapping[str, Array | None], ours: Callable[[str], Array | None]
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
        if np.array_equal(own, other):
            return Sums(size, their is not None)
        with np.errstate(all="ignore"):
            gap = np.subtract(other, own, dtype=np.result_type(own, other, np.float32))
            not_finite = not np.isfinite(other).all()
            return Sums(size, their is not None, dot(gap, gap), dot(gap, own), not_finite)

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
