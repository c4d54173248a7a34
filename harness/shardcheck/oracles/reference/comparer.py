"""Compares the FSDP run's shards with the reference's whole tensors, and adopts rounding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardcheck.data.topology import Region, Topology
from shardcheck.data.trace import Difference
from shardcheck.launch.groups import cpu_group
from shardcheck.parallel import batch_numbers
from shardcheck.record.arrays import Array, bucketed, dot

_ABSENT = (0.0,) * 5


class Comparer:
    """Every method is a collective of the reference's ranks."""

    def __init__(self) -> None:
        self._regions: dict[str, Region] = {}
        self._is_first_holder: dict[str, bool] = {}
        self.topology = Topology(batch_numbers(dist.get_world_size()))

    def learn_regions(self, regions: Mapping[str, Region]) -> None:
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
    ) -> "dict[str, Measure] | None":
        """The tensors that were seen whole. None if any rank has lost the other run."""
        rows = [self._measure_shard(name, theirs or {}, ours) for name in shapes]
        rows.insert(0, (theirs is None, *_ABSENT[1:]))
        totals = torch.tensor(rows, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=cpu_group())
        (lost, *_), *sums = totals.tolist()
        if lost:
            return None
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        return {
            name: Measure(row, replicas=row[0] / sizes[name])
            for name, row in zip(shapes, sums, strict=True)
            if 0 < sizes[name] <= row[0]
        }

    def _measure_shard(
        self, name: str, theirs: Mapping[str, Array | None], ours: Callable[[str], Array | None]
    ) -> tuple[float, ...]:
        if name not in theirs or name not in self._regions:
            return _ABSENT
        region, their, whole = self._regions[name], theirs[name], ours(name)
        if not (size := math.prod(region.size)):
            return _ABSENT
        own = np.zeros(region.size, np.float32) if whole is None else region.of(whole)
        if own.size != size:
            return _ABSENT
        other = np.zeros_like(own) if their is None else their.reshape(own.shape)
        if np.array_equal(own, other):
            return size, their is not None, 0.0, 0.0, 0.0
        with np.errstate(all="ignore"):
            gap = np.subtract(other, own, dtype=np.result_type(own, other, np.float32))
            broken = not np.isfinite(other).all()
            return size, their is not None, dot(gap, gap), dot(gap, own), broken

    def assemble(
        self,
        theirs: Mapping[str, Array | None],
        targets: Mapping[str, torch.Tensor],
        adopt: Callable[[str, Array], None],
    ) -> None:
        """Put the named tensors together from all ranks' shards. Adding zeros is exact."""
        by_type: dict[torch.dtype, list[str]] = {}
        for name, target in targets.items():
            by_type.setdefault(torch.promote_types(target.dtype, torch.float32), []).append(name)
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
                    adopt(name, whole)


class Measure:
    """One tensor of the other run against ours, averaged over its replicas."""

    def __init__(self, sums: list[float], replicas: float) -> None:
        _, holders, squared, along, broken = sums
        self.exists = holders > 0
        self.is_identical = squared == 0
        self.is_finite = not broken
        self._squared, self._along = squared / replicas, along / replicas

    def difference(self, norm: float, tolerance: float, size: float) -> Difference:
        """`norm` is that of our tensor; `size` is what the distance should be read against."""
        if not math.isfinite(self._squared):
            return Difference(math.inf, 0.0, size, math.nan, math.inf)
        excess = self._along / norm**2 if norm else 0.0
        residual = math.sqrt(max(0.0, self._squared - excess * self._along))
        return Difference(math.sqrt(self._squared), tolerance, size, 1 + excess, residual)
