"""Carries each rank's shards from the FSDP run to the same rank of the reference.

[Note: The lock-step protocol]
Two correct runs drift apart once their sums are ordered differently, and Adam or a ReLU turns the
last bit into any difference at all. So the two runs go side by side. At each `ComparisonPoint` the
`Leader`, in the FSDP run, sends its shards over a one-way link. The `Follower`, in the reference,
waits for the shards, measures them against its unsharded tensors, and adopts (copies over its own)
every tensor that differs by rounding alone. A correct run is then matched bit for bit at any step,
while a real difference is reported and not adopted. At "start" the follower adopts all weights,
whatever their difference, and the buffers and the RNG state too.

Three kinds of message travel, in the order of the leader's events:

    RandomState   before a possible random draw, while no model is known; the follower adopts it
    Total         the result of the program's own all-reduce of a statistic, such as a norm,
                  between backward and the update
    Shards        at every point; at "start" with the regions, the buffers and the RNG state

The follower drops a message of the first two kinds if it reaches a point without the matching
event. If `Shards` are for another kind of point than the follower's, the runs are out of step.
Then, or when a leader has gone, every follower closes its link and both runs go on uncompared.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch.optim import Optimizer

from shardcheck.data.facts import Note, OutOfStep
from shardcheck.data.topology import Region
from shardcheck.data.trace import Comparison, Difference, Point
from shardcheck.launch.groups import group_for
from shardcheck.launch.link import Link
from shardcheck.oracles.reference import tolerance
from shardcheck.oracles.reference.comparer import Comparer, Measure
from shardcheck.oracles.reference.replicas import Replicas
from shardcheck.record.arrays import Array, as_array, assign, comparable, digest, norm
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import ComparisonPoint, Oracle, Precision, coarsest
from shardcheck.record.probes.probe import Emit
from shardcheck.record.randomness import RandomState

Measures = dict[str, Measure]
Differences = dict[str, Difference]
Message = TypeVar("Message")


@dataclass(frozen=True)
class Shards:
    """One rank's local weights or gradients at a comparison point, by FQN."""

    point: Point
    values: Mapping[str, Array | None]
    """None for a missing gradient."""
    regions: Mapping[str, Region] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)
    random_state: RandomState | None = None
    reduced_in: torch.dtype = torch.float64
    """The coarsest dtype that was summed over ranks; a communication hook may compress."""


@dataclass(frozen=True)
class Total:
    """What the program's own all-reduce gave, between backward and the update."""

    values: Array


class Inbox:
    """The reference's end of the link."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._next: object = None
        self.is_out_of_step = False

    def take(self, kind: type[Message]) -> Message | None:
        """Waits for the next message, and consumes it only if it is of this kind."""
        self._next = self._next or self.link.receive()
        if not isinstance(message := self._next, kind):
            return None
        self._next = None
        return message

    def shards(self, point: Point) -> Shards | None:
        """The leader's shards for this point. If there are none, closes the link."""
        while self.take(RandomState) or self.take(Total):
            pass
        message, self._next = self._next, None
        if isinstance(message, Shards) and message.point == point:
            return message
        self.is_out_of_step |= message is not None
        self.link.close()
        return None


class Leader(Oracle):
    """Sends this rank's tensors to the follower. See [Note: The lock-step protocol]."""

    def __init__(self, link: Link, emit: Emit) -> None:
        self._link, self._emit = link, emit

    def before_random_draw(self) -> None:
        self._link.send(RandomState.capture())

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        self._link.send(Total(as_array(total)))

    def before_update(self, optimizer: Optimizer) -> None:
        if noise := tolerance.optimizer_noise(optimizer):
            name = type(optimizer).__name__
            self._emit(Note(f"{name}'s updates are compared only to {noise:.0%}."))

    def compare(self, point: ComparisonPoint) -> None:
        inventory = point.inventory
        values = {name: _value(point, name) for name in point.names}
        shards = Shards(point.kind, values, reduced_in=point.precision.reduce)
        if point.kind == "start":
            regions = {name: inventory.parameters[name].region for name in point.names}
            buffers = {name: as_array(buffer) for name, buffer in inventory.buffers().items()}
            shards = Shards("start", values, regions, buffers, RandomState.capture())
        self._link.send(shards)

    def loss_noise(self, precision: Precision) -> float:
        return tolerance.kernel_noise(coarsest(precision.autocast, precision.policy))


class PlainLeader(Leader):
    """The leader when neither of the two runs uses FSDP, as in the check for repeatability."""

    def compare(self, point: ComparisonPoint) -> None:
        # Unseeded ranks start from different weights. Under FSDP their shards still make up one
        # model, but without FSDP the ranks agree only if they all take rank 0's weights.
        if point.kind == "start":
            for name in point.names:
                weight = point.inventory.parameters[name].weight()
                torch.distributed.broadcast(weight, src=0, group=group_for(weight))
        super().compare(point)


class Follower(Oracle):
    """Compares and adopts the leader's tensors. See [Note: The lock-step protocol]."""

    def __init__(self, link: Link, replicas: Replicas, emit: Emit) -> None:
        self._inbox, self._replicas, self._emit = Inbox(link), replicas, emit
        self._comparer = Comparer()
        self._is_following = True
        # The norms of the gradients after the latest backward, before any unscaling or clipping.
        self._reduced_norms: Mapping[str, float] = {}
        self._largest_update: dict[str, float] = {}
        # The `optimizer_noise` of each parameter whose optimizer has any.
        self._optimizer_noise: dict[torch.Tensor, float] = {}

    def before_random_draw(self) -> None:
        # Sharded initialisation consumes other random numbers, which would change the batches.
        if state := self._inbox.take(RandomState):
            state.restore()

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        """Undoes the program's all-reduce wherever it was meant to add up shards.

        A program may sum a statistic of its shards, such as a squared gradient norm. In the
        reference each rank's `part` already covers the whole tensor, and so equals the leader's
        total. Summing it would count every replica again.
        """
        theirs = self._inbox.take(Total)
        if theirs is None or theirs.values.shape != part.shape:
            return
        ours, noise = as_array(part), tolerance.kernel_noise(part.dtype)
        is_whole = np.isclose(ours, theirs.values, rtol=noise, atol=0)
        assign(total, np.where(is_whole, ours, as_array(total)))

    def before_update(self, optimizer: Optimizer) -> None:
        if noise := tolerance.optimizer_noise(optimizer):
            for group in optimizer.param_groups:
                self._optimizer_noise.update(dict.fromkeys(group["params"], noise))

    def compare(self, point: ComparisonPoint) -> None:
        if not self._is_following:
            return
        shards = self._inbox.shards(point.kind)
        if point.kind == "start":
            self._comparer.learn_regions(shards.regions if shards else {})
        elif point.kind != "update" and not point.names:
            return
        measures = self._measure(shards, point)
        if shards is None or measures is None:
            return
        if point.kind == "start":
            differences = self._follow_first_weights(point, shards, measures)
        elif point.kind == "update":
            differences = self._follow_updates(point, shards, measures)
        else:
            differences = self._follow_gradients(point, shards, measures)
        self._emit(Comparison(point.kind, point.step, len(measures), differences))

    def _follow_first_weights(
        self, point: ComparisonPoint, shards: Shards, measures: Measures
    ) -> Differences:
        differences = {}
        for name, measure in measures.items():
            if not measure.is_identical:
                weight = comparable(point.inventory.parameters[name])
                size = norm(as_array(weight))
                allowed = tolerance.kernel_noise(weight.dtype) * size
                differences[name] = measure.difference(size, allowed, size)
        # Weights that measured as identical are adopted too: each rank has compared only the region
        # of its leader's shard, and unseeded ranks differ everywhere else.
        self._adopt_weights(shards, point, measures)
        _adopt_buffers(point.inventory, shards.buffers)
        assert shards.random_state is not None
        shards.random_state.restore()
        return differences

    def _follow_gradients(
        self, point: ComparisonPoint, shards: Shards, measures: Measures
    ) -> Differences:
        if point.kind == "backward":
            self._reduced_norms = point.norms
        differences = self._gradient_differences(point, measures, shards.reduced_in)
        parameters = point.inventory.parameters
        for name, measure in measures.items():
            # FSDP1 gives an unused parameter a gradient of zeros where autograd leaves None. The
            # optimizer then applies weight decay and momentum, so the reference needs zeros too.
            if measure.exists and name not in point.norms:
                parameters[name].handle.grad = torch.zeros_like(parameters[name].handle)
        noisy = {}
        for name, difference in differences.items():
            if difference.is_noise and (gradient := parameters[name].handle.grad) is not None:
                noisy[name] = gradient
        self._comparer.adopt(shards.values, noisy)
        return differences

    def _follow_updates(
        self, point: ComparisonPoint, shards: Shards, measures: Measures
    ) -> Differences:
        differences = {}
        for name, measure in measures.items():
            update = point.norms[name]
            # Momentum carries the errors of large updates into small ones.
            largest = self._largest_update[name] = max(update, self._largest_update.get(name, 0))
            if measure.is_identical:
                continue
            parameter = point.inventory.parameters[name]
            weight = comparable(parameter)
            size = norm(as_array(weight))
            if measure.is_finite or math.isfinite(size):
                noise = self._optimizer_noise.get(parameter.handle, 0.0)
                allowed = tolerance.update_tolerance(size, largest, weight.dtype, noise)
                differences[name] = measure.difference(size, allowed, update)
        noisy = [name for name, difference in differences.items() if difference.is_noise]
        self._adopt_weights(shards, point, noisy)
        return differences

    def _measure(self, shards: Shards | None, point: ComparisonPoint) -> Measures | None:
        shapes = {name: point.inventory.parameters[name].shape for name in point.names}
        measures = self._comparer.measure(
            shards.values if shards else None, shapes, functools.partial(_value, point)
        )
        if measures is None:
            self._is_following = False
            self._inbox.link.close()
        if self._inbox.is_out_of_step:
            self._emit(OutOfStep())
        return measures

    def _gradient_differences(
        self, point: ComparisonPoint, measures: Measures, reduced_in: torch.dtype
    ) -> Differences:
        unequal = {}
        for name, measure in measures.items():
            # Overflow in both runs is left to the loss scaler, or to the `finite` check.
            either_is_finite = measure.is_finite or math.isfinite(point.norms.get(name, 0.0))
            if either_is_finite and not measure.is_identical:
                unequal[name] = measure
        scales = self._gradient_scales(point) if unequal else {}
        largest = max((scale.numel for scale in scales.values()), default=0)
        clipping = tolerance.clipping_noise(largest) if point.kind == "step" else 0.0
        ranks = self._comparer.topology.data_parallel_size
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
            if reduced := self._reduced_norms.get(name):
                summands = self._replicas.by_name[name].summands * norms[name] / reduced
            neighbours = by_module.get(name.rpartition(".")[0], 0.0)
            scales[name] = tolerance.GradientScale(numel, norms[name], summands, neighbours, model)
        return scales

    def _adopt_weights(self, shards: Shards, point: ComparisonPoint, names: Iterable[str]) -> None:
        parameters = point.inventory.parameters
        targets = {name: comparable(parameters[name], parameters[name].handle) for name in names}
        self._comparer.adopt(shards.values, targets)


def _adopt_buffers(inventory: Inventory, theirs: Mapping[str, Array]) -> None:
    for name, buffer in inventory.buffers().items():
        ours, values = as_array(buffer), theirs.get(name)
        # Equal buffers are left alone: an expanded one, like position ids, cannot be written.
        if values is not None and values.shape == ours.shape and digest(values) != digest(ours):
            assign(buffer, values)


def _value(point: ComparisonPoint, name: str) -> Array | None:
    """The weight or the gradient, whichever is compared at this point."""
    parameter = point.inventory.parameters[name]
    tensor = comparable(parameter) if point.kind in ("start", "update") else parameter.gradient()
    return None if tensor is None else as_array(tensor)
