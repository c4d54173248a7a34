"""What a run does at each point of comparison: nothing, hand over its shards, or compare."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from shardcheck.launch.groups import group_for
from shardcheck.launch.link import Link
from shardcheck.record import tolerance
from shardcheck.record.arrays import Array, as_array, assign, digest, norm
from shardcheck.record.comparer import Comparer, Measure
from shardcheck.record.facts import OutOfStep
from shardcheck.record.inventory import Inventory
from shardcheck.record.randomness import RandomState
from shardcheck.record.relay import Inbox, Shards, Total
from shardcheck.record.replicas import Replicas
from shardcheck.record.trace import Comparison, Difference, Point


@dataclass
class Precision:
    """The coarsest types that were seen at work."""

    autocast: torch.dtype = torch.float64
    reduce: torch.dtype = torch.float64
    optimizer_noise: dict[torch.Tensor, float] = field(default_factory=dict)
    """For the tensors of an optimizer that rounds more coarsely than their own type."""


@dataclass
class Moment:
    inventory: Inventory
    step: int
    precision: Precision
    names: Collection[str]
    norms: Mapping[str, float] = field(default_factory=dict)
    """Of this rank's gradients, or of its updates."""


class Role:
    """A run on its own."""

    def random_point(self) -> None:
        pass

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        pass

    def start(self, moment: Moment) -> None:
        pass

    def gradients(self, point: Point, moment: Moment) -> None:
        pass

    def weights(self, moment: Moment) -> None:
        pass


class Leader(Role):
    def __init__(self, link: Link) -> None:
        self._link = link

    def random_point(self) -> None:
        self._link.send(RandomState.capture())

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        self._link.send(Total(as_array(total)))

    def start(self, moment: Moment) -> None:
        parameters = moment.inventory.parameters
        regions = {name: parameters[name].region for name in moment.names}
        buffers = {name: as_array(buffer) for name, buffer in moment.inventory.buffers().items()}
        self._link.send(Shards("start", _weights(moment), regions, buffers, RandomState.capture()))

    def gradients(self, point: Point, moment: Moment) -> None:
        values = {name: _gradient(moment.inventory, name) for name in moment.names}
        self._link.send(Shards(point, values, reduced_in=moment.precision.reduce))

    def weights(self, moment: Moment) -> None:
        self._link.send(Shards("update", _weights(moment)))


class PlainLeader(Leader):
    """Unseeded ranks make one model under FSDP, each giving its shard. Here rank 0 gives all."""

    def start(self, moment: Moment) -> None:
        for name in moment.names:
            weight = moment.inventory.parameters[name].weight()
            torch.distributed.broadcast(weight, src=0, group=group_for(weight))
        super().start(moment)


class Follower(Role):
    def __init__(self, link: Link, replicas: Replicas, emit: Callable[[object], None]) -> None:
        self._inbox, self._replicas, self._emit = Inbox(link), replicas, emit
        self._comparer = Comparer()
        self._is_following = True
        self._reduced_norms: Mapping[str, float] = {}
        self._largest_update: dict[str, float] = {}

    def random_point(self) -> None:
        self._inbox.follow_random_state()

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        """A sum over shards, as for a gradient's norm, must not count each whole replica again."""
        theirs, noise = self._inbox.total(), tolerance.kernel_noise(part.dtype)
        if theirs is None or theirs.shape != part.shape:
            return
        ours = as_array(part)
        assign(total, np.where(np.isclose(ours, theirs, rtol=noise, atol=0), ours, as_array(total)))

    def start(self, moment: Moment) -> None:
        if not self._is_following:
            return
        shards = self._inbox.shards("start")
        self._comparer.learn_regions(shards.regions if shards else {})
        measures = self._measure(shards, moment, lambda name: _weight(moment.inventory, name))
        if shards is None or measures is None:
            return
        differences = {}
        for name, measure in measures.items():
            if not measure.is_identical:
                weight = moment.inventory.parameters[name].weight()
                size = norm(as_array(weight))
                allowed = tolerance.kernel_noise(weight.dtype) * size
                differences[name] = measure.difference(size, allowed, size)
        # All of them: unseeded ranks each match their own shard, and differ in all the rest.
        self._adopt_weights(shards, moment, measures)
        _adopt_buffers(moment.inventory, shards.buffers)
        assert shards.random_state is not None
        shards.random_state.restore()
        self._emit(Comparison("start", moment.step, len(measures), differences))

    def gradients(self, point: Point, moment: Moment) -> None:
        if not self._is_following:
            return
        shards = self._inbox.shards(point)
        if not moment.names:
            return
        measures = self._measure(shards, moment, lambda name: _gradient(moment.inventory, name))
        if shards is None or measures is None:
            return
        if point == "backward":
            self._reduced_norms = moment.norms
        differences = self._gradient_differences(point, moment, measures, shards.reduced_in)
        parameters = moment.inventory.parameters
        for name, measure in measures.items():
            # FSDP1 gives zeros where autograd gives nothing, and the optimizer then decays.
            if measure.exists and name not in moment.norms:
                parameters[name].handle.grad = torch.zeros_like(parameters[name].handle)
        noisy = {
            name: gradient
            for name, found in differences.items()
            if found.is_noise and (gradient := parameters[name].handle.grad) is not None
        }
        self._comparer.assemble(shards.values, noisy, lambda name, new: assign(noisy[name], new))
        self._emit(Comparison(point, moment.step, len(measures), differences))

    def weights(self, moment: Moment) -> None:
        if not self._is_following:
            return
        shards = self._inbox.shards("update")
        measures = self._measure(shards, moment, lambda name: _weight(moment.inventory, name))
        if shards is None or measures is None:
            return
        differences = {}
        for name, measure in measures.items():
            update = moment.norms[name]
            # Momentum carries the errors of large updates into small ones.
            largest = self._largest_update[name] = max(update, self._largest_update.get(name, 0))
            if measure.is_identical:
                continue
            weight = moment.inventory.parameters[name].weight()
            size = norm(as_array(weight))
            if measure.is_finite or math.isfinite(size):
                handle = moment.inventory.parameters[name].handle
                noise = moment.precision.optimizer_noise.get(handle, 0.0)
                allowed = tolerance.update_tolerance(size, largest, weight.dtype, noise)
                differences[name] = measure.difference(size, allowed, update)
        self._adopt_weights(shards, moment, [n for n, d in differences.items() if d.is_noise])
        self._emit(Comparison("update", moment.step, len(measures), differences))

    def _measure(
        self, shards: Shards | None, moment: Moment, ours: Callable[[str], Array | None]
    ) -> dict[str, Measure] | None:
        shapes = {name: moment.inventory.parameters[name].shape for name in moment.names}
        measures = self._comparer.measure(shards.values if shards else None, shapes, ours)
        if measures is None:
            self._is_following = False
            self._inbox.close()
        if self._inbox.is_out_of_step:
            self._emit(OutOfStep())
        return measures

    def _gradient_differences(
        self, point: Point, moment: Moment, measures: dict[str, Measure], reduced_in: torch.dtype
    ) -> dict[str, Difference]:
        # Overflow in both runs is the loss scaler's business, or that of the `finite` check.
        unequal = {
            name: measure
            for name, measure in measures.items()
            if not measure.is_identical
            and (measure.is_finite or math.isfinite(moment.norms.get(name, 0.0)))
        }
        scales = self._gradient_scales(moment) if unequal else {}
        largest = max((scale.numel for scale in scales.values()), default=0)
        clipping = tolerance.clipping_noise(largest) if point == "step" else 0.0
        ranks = torch.distributed.get_world_size()
        differences = {}
        for name, measure in unequal.items():
            replica, scale = self._replicas.by_name[name], scales[name]
            compute = tolerance.coarsest(replica.compute_dtype, moment.precision.autocast)
            reduce = tolerance.coarsest(replica.reduce_dtype, reduced_in)
            allowed = tolerance.gradient_tolerance(scale, ranks, compute, reduce)
            allowed += clipping * scale.norm
            differences[name] = measure.difference(scale.norm, allowed, scale.norm)
        return differences

    def _gradient_scales(self, moment: Moment) -> dict[str, tolerance.GradientScale]:
        parameters = moment.inventory.parameters
        numels = {name: math.prod(parameters[name].shape) or 1 for name in moment.names}
        norms = {name: moment.norms.get(name, 0.0) for name in numels}
        finite = {name: value for name, value in norms.items() if math.isfinite(value)}
        model = math.hypot(*finite.values()) / math.sqrt(sum(numels.values()))
        by_module: dict[str, float] = {}
        for name, value in finite.items():
            module = name.rpartition(".")[0]
            by_module[module] = max(by_module.get(module, 0.0), value / math.sqrt(numels[name]))
        scales = {}
        for name, numel in numels.items():
            # Since backward, the program may have unscaled or clipped.
            reduced = self._reduced_norms.get(name)
            summands = (
                self._replicas.by_name[name].summands * norms[name] / reduced if reduced else 0
            )
            neighbours = by_module.get(name.rpartition(".")[0], 0.0)
            scales[name] = tolerance.GradientScale(numel, norms[name], summands, neighbours, model)
        return scales

    def _adopt_weights(self, shards: Shards, moment: Moment, names: Collection[str]) -> None:
        targets = {name: moment.inventory.parameters[name].handle for name in names}
        self._comparer.assemble(
            shards.values, targets, lambda name, new: assign(targets[name], new)
        )


def _adopt_buffers(inventory: Inventory, theirs: Mapping[str, Array]) -> None:
    for name, buffer in inventory.buffers().items():
        ours, values = as_array(buffer), theirs.get(name)
        # Equal ones are left alone: an expanded buffer, like position ids, cannot be written.
        if values is not None and values.shape == ours.shape and digest(values) != digest(ours):
            assign(buffer, values)


def _weight(inventory: Inventory, name: str) -> Array:
    return as_array(inventory.parameters[name].weight())


def _weights(moment: Moment) -> dict[str, Array]:
    return {name: _weight(moment.inventory, name) for name in moment.names}


def _gradient(inventory: Inventory, name: str) -> Array | None:
    gradient = inventory.parameters[name].gradient()
    return None if gradient is None else as_array(gradient)
