"""Carries each rank's shards from the FSDP run to the same rank of the reference.

[Note: The lock-step protocol]
Two correct runs drift apart once their sums are ordered differently, and Adam or a ReLU turns the
last bit into any difference at all. So the two runs go side by side. At each `ComparisonPoint` the
`Leader`, in the FSDP run, sends its shards over a one-way link. The `Follower`, in the reference,
waits for them, measures them against its whole tensors, and takes over every tensor that differs
by rounding alone. A correct run is then matched bit for bit at any step, and a faulty one is left
behind at its first real difference.

Three kinds of message travel, in the order of the leader's events:

    RandomState   before a draw that precedes the first forward; the follower takes it over
    Total         the result of the program's own all-reduce between backward and the update
    Shards        at every point; at "start" with the regions, the buffers and the random state

The follower skips the first two kinds if it has no use for them. If `Shards` are for another point
than its own, the runs are out of step: it closes the link, and both go on alone.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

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
from shardcheck.record.arrays import Array, as_array, assign, digest, norm
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import ComparisonPoint, Oracle, Precision, coarsest
from shardcheck.record.probes.probe import Emit
from shardcheck.record.randomness import RandomState

Measures = dict[str, Measure]
Differences = dict[str, Difference]


@dataclass(frozen=True)
class Shards:
    point: Point
    values: Mapping[str, Array | None]
    """None for a missing gradient."""
    regions: Mapping[str, Region] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)
    random_state: RandomState | None = None
    reduced_in: torch.dtype = torch.float64
    """The coarsest type that was summed over ranks; a communication hook may compress."""


@dataclass(frozen=True)
class Total:
    """What the program's own all-reduce gave, between backward and the update."""

    values: Array


class Inbox:
    """The reference's end of the link."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._next: object = None
        self.is_out_of_step = False

    def follow_random_state(self) -> None:
        """Sharded initialisation uses up other random numbers, which would change the batches."""
        if isinstance(state := self._peek(), RandomState):
            state.restore()
            self._next = None

    def total(self) -> Array | None:
        if not isinstance(total := self._peek(), Total):
            return None
        self._next = None
        return total.values

    def shards(self, point: Point) -> Shards | None:
        while isinstance(self._peek(), RandomState | Total):
            self._next = None
        message, self._next = self._next, None
        if isinstance(message, Shards) and message.point == point:
            return message
        self.is_out_of_step |= message is not None
        self.close()
        return None

    def close(self) -> None:
        self._link.close()

    def _peek(self) -> object:
        self._next = self._next or self._link.receive()
        return self._next


class Leader(Oracle):
    def __init__(self, link: Link, emit: Emit) -> None:
        self._link, self._emit = link, emit

    def before_random_draw(self) -> None:
        self._link.send(RandomState.capture())

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        self._link.send(Total(as_array(total)))

    def before_update(self, optimizer: Optimizer) -> None:
        if noise := tolerance.optimizer_noise(optimizer):
            self._emit(
                Note(f"{type(optimizer).__name__}'s updates are compared only to {noise:.0%}.")
            )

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
    """Leads a run that has no FSDP either."""

    def compare(self, point: ComparisonPoint) -> None:
        # Under FSDP, unseeded ranks make one model from their shards. Here rank 0 gives it all.
        if point.kind == "start":
            for name in point.names:
                weight = point.inventory.parameters[name].weight()
                torch.distributed.broadcast(weight, src=0, group=group_for(weight))
        super().compare(point)


class Follower(Oracle):
    def __init__(self, link: Link, replicas: Replicas, emit: Emit) -> None:
        self._inbox, self._replicas, self._emit = Inbox(link), replicas, emit
        self._comparer = Comparer()
        self._is_following = True
        self._reduced_norms: Mapping[str, float] = {}
        self._largest_update: dict[str, float] = {}
        # For the tensors of an optimizer that rounds more coarsely than their own type.
        self._optimizer_noise: dict[torch.Tensor, float] = {}

    def before_random_draw(self) -> None:
        self._inbox.follow_random_state()

    def summed(self, part: torch.Tensor, total: torch.Tensor) -> None:
        """A sum over shards, as for a gradient's norm, must not count each whole replica again."""
        theirs, noise = self._inbox.total(), tolerance.kernel_noise(part.dtype)
        if theirs is None or theirs.shape != part.shape:
            return
        ours = as_array(part)
        assign(total, np.where(np.isclose(ours, theirs, rtol=noise, atol=0), ours, as_array(total)))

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
                weight = point.inventory.parameters[name].weight()
                size = norm(as_array(weight))
                allowed = tolerance.kernel_noise(weight.dtype) * size
                differences[name] = measure.difference(size, allowed, size)
        # Identical ones are adopted too: each rank has compared only its own shard, and unseeded
        # ranks differ in all the rest.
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
            # FSDP1 gives zeros where autograd gives nothing, and the optimizer then decays.
            if measure.exists and name not in point.norms:
                parameters[name].handle.grad = torch.zeros_like(parameters[name].handle)
        noisy = {
            name: gradient
            for name, found in differences.items()
            if found.is_noise and (gradient := parameters[name].handle.grad) is not None
        }
        self._comparer.assemble(shards.values, noisy, lambda name, new: assign(noisy[name], new))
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
            weight = point.inventory.parameters[name].weight()
            size = norm(as_array(weight))
            if measure.is_finite or math.isfinite(size):
                handle = point.inventory.parameters[name].handle
                noise = self._optimizer_noise.get(handle, 0.0)
                allowed = tolerance.update_tolerance(size, largest, weight.dtype, noise)
                differences[name] = measure.difference(size, allowed, update)
        self._adopt_weights(shards, point, [n for n, d in differences.items() if d.is_noise])
        return differences

    def _measure(self, shards: Shards | None, point: ComparisonPoint) -> Measures | None:
        shapes = {name: point.inventory.parameters[name].shape for name in point.names}
        measures = self._comparer.measure(
            shards.values if shards else None, shapes, functools.partial(_value, point)
        )
        if measures is None:
            self._is_following = False
            self._inbox.close()
        if self._inbox.is_out_of_step:
            self._emit(OutOfStep())
        return measures

    def _gradient_differences(
        self, point: ComparisonPoint, measures: Measures, reduced_in: torch.dtype
    ) -> Differences:
        # Overflow in both runs is the loss scaler's business, or that of the `finite` check.
        unequal = {
            name: measure
            for name, measure in measures.items()
            if not measure.is_identical
            and (measure.is_finite or math.isfinite(point.norms.get(name, 0.0)))
        }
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
            # Since backward, the program may have unscaled or clipped.
            reduced = self._reduced_norms.get(name)
            summands = (
                self._replicas.by_name[name].summands * norms[name] / reduced if reduced else 0
            )
            neighbours = by_module.get(name.rpartition(".")[0], 0.0)
            scales[name] = tolerance.GradientScale(numel, norms[name], summands, neighbours, model)
        return scales

    def _adopt_weights(
        self, shards: Shards, point: ComparisonPoint, names: Collection[str]
    ) -> None:
        targets = {name: point.inventory.parameters[name].handle for name in names}
        self._comparer.assemble(
            shards.values, targets, lambda name, new: assign(targets[name], new)
        )


def _adopt_buffers(inventory: Inventory, theirs: Mapping[str, Array]) -> None:
    for name, buffer in inventory.buffers().items():
        ours, values = as_array(buffer), theirs.get(name)
        # Equal ones are left alone: an expanded buffer, like position ids, cannot be written.
        if values is not None and values.shape == ours.shape and digest(values) != digest(ours):
            assign(buffer, values)


def _value(point: ComparisonPoint, name: str) -> Array | None:
    """The weight or the gradient, whichever is compared at this point."""
    parameter = point.inventory.parameters[name]
    tensor = parameter.weight() if point.kind in ("start", "update") else parameter.gradient()
    return None if tensor is None else as_array(tensor)
