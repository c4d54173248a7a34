"""Holds each measured distance against the rounding that `tolerance.py` allows for its tensor."""

import math
from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from shardcheck.data.trace import Difference
from shardcheck.oracles.reference import tolerance
from shardcheck.oracles.reference.comparer import Measure
from shardcheck.oracles.reference.replicas import Replicas
from shardcheck.record.arrays import as_array, comparable, norm
from shardcheck.record.oracle import ComparisonPoint, coarsest

Measures = dict[str, Measure]
Differences = dict[str, Difference]


class Rounding:
    """Keeps what the tolerances need to know of earlier points. Equal tensors get no entry."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.reduced_norms: Mapping[str, float] = {}
        """The norms of the gradients after the latest backward, before unscaling or clipping."""
        self._largest_update: dict[str, float] = {}
        # The `optimizer_noise` of each parameter whose optimizer has any.
        self._optimizer_noise: dict[torch.Tensor, float] = {}

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if noise := tolerance.optimizer_noise(optimizer):
            for group in optimizer.param_groups:
                self._optimizer_noise.update(dict.fromkeys(group["params"], noise))

    def in_updates(self, point: ComparisonPoint, measures: Measures) -> Differences:
        parameters = point.inventory.parameters
        differences = {}
        for name, measure in measures.items():
            update = point.norms[name]
            # Momentum carries the errors of large updates into small ones.
            largest = self._largest_update[name] = max(update, self._largest_update.get(name, 0))
            if measure.is_identical:
                continue
            weight = comparable(parameters[name])
            size = norm(as_array(weight))
            if measure.is_finite or math.isfinite(size):
                noise = self._optimizer_noise.get(parameters[name].handle, 0.0)
                allowed = tolerance.update_tolerance(size, largest, weight.dtype, noise)
                arithmetic = tolerance.update_tolerance(0.0, largest, weight.dtype, noise)
                allowed = min(allowed, measure.explained_by(arithmetic))
                differences[name] = measure.difference(size, allowed, update)
        return differences

    def in_gradients(
        self, point: ComparisonPoint, measures: Measures, reduced_in: torch.dtype, ranks: int
    ) -> Differences:
        """Each was summed over this many `ranks`."""
        unequal = {}
        for name, measure in measures.items():
            # Overflow in both runs is left to the loss scaler, or to the `finite` check.
            either_is_finite = measure.is_finite or math.isfinite(point.norms.get(name, 0.0))
            if either_is_finite and not measure.is_identical:
                unequal[name] = measure
        scales = self._gradient_scales(point) if unequal else {}
        largest = max((scale.numel for scale in scales.values()), default=0)
        clipping = tolerance.clipping_noise(largest) if point.kind == "step" else 0.0
        differences = {}
        for name, measure in unequal.items():
            replica, scale = self._replicas.by_name[name], scales[name]
            compute = coarsest(replica.compute_dtype, point.precision.autocast)
            reduce = coarsest(replica.reduce_dtype, reduced_in)
            allowed = tolerance.gradient_tolerance(scale, ranks, compute, reduce)
            allowed += clipping * scale.norm
            differences[name] = measure.difference(scale.norm, allowed, scale.norm)
        return differences

    def _gradient_scales(self, point: ComparisonPoint) -> dict[str, tolerance.GradientScale]:
        parameters = point.inventory.parameters
        numels = {name: math.prod(parameters[name].shape) or 1 for name in point.names}
        norms = {name: point.norms.get(name, 0.0) for name in numels}
        finite = {name: value for name, value in norms.items() if math.isfinite(value)}
        model = math.hypot(*finite.values()) / math.sqrt(sum(numels.values()))
        by_module: dict[str, float] = {}
        for name, value in finite.items():
            module = name.rpartition(".")[0]
            by_module[module] = max(by_module.get(module, 0.0), value / math.sqrt(numels[name]))
        scales = {}
        for name, numel in numels.items():
            # The program may have unscaled or clipped since backward, so scale the summands alike.
            summands = 0.0
            if reduced := self.reduced_norms.get(name):
                summands = self._replicas.by_name[name].summands * norms[name] / reduced
            neighbours = by_module.get(name.rpartition(".")[0], 0.0)
            scales[name] = tolerance.GradientScale(numel, norms[name], summands, neighbours, model)
        return scales
