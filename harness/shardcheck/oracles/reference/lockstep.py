"""Carries each rank's shards from the FSDP run to the same rank of the reference.

[Note: The lock-step protocol]
Two correct runs drift apart once their sums are ordered differently, and Adam or a ReLU turns the
last bit into any difference at all. So the two runs go side by side. At each `ComparisonPoint` the
`Leader`, in the FSDP run, sends its shards over a one-way link. The `Follower`, in the reference,
waits for the shards, measures them against its unsharded tensors, and adopts (copies over its own)
every tensor that differs by rounding alone. A correct run is then matched bit for bit at any step,
while a real difference is reported and not adopted. The one other difference that it takes over is
a draw of random numbers (see `draws.py`), and it says so. At "start" it adopts all weights, the
buffers and the RNG state, once it has measured them: a difference there is then reported only once.

Two kinds of message travel, in the order of the leader's events:

    Event    the RNG state before a possible random draw; where a step or an epoch is to end; or
             this rank's part in one of the program's own collectives; see [Note: Sums over shards]
    Shards   at every point; at "start" with the regions, the buffers and the draws

The follower drops an `Event` if it reaches a point without a matching one of its own. If `Shards`
are for another kind of point than the follower's, the runs are out of step. Then, or when a leader
has gone, every follower closes its link and both runs go on uncompared.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardcheck.data.facts import DrawnBuffers, Note, OutOfStep, Redrawn, Unmirrored
from shardcheck.data.trace import Comparison
from shardcheck.launch.groups import cpu_group, group_for
from shardcheck.launch.rank import Rank
from shardcheck.oracles.reference import first_weights, tolerance
from shardcheck.oracles.reference.comparer import Comparer, from_rank_zero
from shardcheck.oracles.reference.differences import Differences, Measures, Rounding
from shardcheck.oracles.reference.draws import (
    Draws,
    DrawsByName,
    Lines,
    explain_a_difference,
    of_all_ranks,
)
from shardcheck.oracles.reference.faint_updates import FaintUpdateFinder
from shardcheck.oracles.reference.inbox import Event, Inbox, Shards
from shardcheck.oracles.reference.partial_loads import PartialLoadFinder
from shardcheck.oracles.reference.replicas import Replicas
from shardcheck.oracles.reference.shard_sums import Call, Part, ShardSums, watch_sums
from shardcheck.record.arrays import Array, as_array, comparable
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import ComparisonPoint, Oracle, Precision, coarsest
from shardcheck.record.randomness import RandomState

_BEFORE_THE_MODEL = "a draw before any model has been called"


class _Side(Oracle):
    """What the leader and the follower both watch: random draws, and the program's collectives."""

    def __init__(self, rank: Rank) -> None:
        assert rank.link is not None
        self._link, self._emit = rank.link, rank.emit
        self._inventory = Inventory({})
        self._draws = Draws(rank, self._note_draw)
        self._latest_draw: Lines | None = None
        watch_sums(rank, self._before_collective)

    def track(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def before_fsdp(self) -> None:
        if not self._draws.is_wanted:
            self._draws.stop()
            self._draws.ignore_earlier_arrays()
        self._draws.is_wanted, self._draws.wants_buffers = True, False

    def before_forward(self) -> None:
        self._draws.stop()
        self._latest_draw = None

    before_backward = before_forward

    def _note_draw(self, lines: Lines) -> None:
        if lines != self._latest_draw and self._inventory.parameters:
            self._latest_draw = lines
            self._before_other_draw(lines)

    def _before_other_draw(self, lines: Lines) -> None:
        """In training, the program draws at another line than it last did."""
        raise NotImplementedError

    def _before_collective(self, call: Call) -> torch.Tensor | None:
        raise NotImplementedError

    def _first_draws(self, point: ComparisonPoint) -> DrawsByName:
        tensors = {name: point.inventory.parameters[name].weight() for name in point.names}
        return self._draws.take(tensors | point.inventory.buffers())


class Leader(_Side):
    """Sends this rank's tensors to the follower. See [Note: The lock-step protocol]."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._draws.wants_buffers = True

    def before_random_draw(self) -> None:
        self._link.send(Event(_BEFORE_THE_MODEL, RandomState.capture()))

    def _before_other_draw(self, lines: Lines) -> None:
        self._link.send(Event(lines, RandomState.capture()))

    def agree(self, question: str, answer: int) -> int:
        self._link.send(Event(question, answer))
        return answer

    def _before_collective(self, call: Call) -> None:
        if self._link.is_open:
            self._link.send(Event(call.key, Part.of(call.tensor)))

    def before_update(self, optimizer: Optimizer) -> None:
        if noise := tolerance.optimizer_noise(optimizer):
            name = type(optimizer).__name__
            self._emit(Note(f"{name}'s updates are compared only to {noise:.0%}."))

    def compare(self, point: ComparisonPoint) -> None:
        inventory = point.inventory
        values = {name: _value(point, name) for name in point.names}
        shards = Shards(point.kind, values, reduced_in=point.precision.reduce)
        if point.kind in ("start", "update"):
            shards = replace(shards, random_state=RandomState.capture())
        if point.kind == "start":
            regions = {name: inventory.parameters[name].region for name in point.names}
            buffers = {name: as_array(buffer) for name, buffer in inventory.buffers().items()}
            draws = self._first_draws(point)
            shards = replace(shards, regions=regions, buffers=buffers, draws=draws)
            if drawn := frozenset(draws.keys() & buffers.keys()):
                self._emit(DrawnBuffers(drawn))
            # From here on, the reference's own draws decide.
            self._draws.is_wanted = self._draws.wants_buffers = False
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


class Follower(_Side):
    """Compares and adopts the leader's tensors. See [Note: The lock-step protocol]."""

    def __init__(self, rank: Rank, replicas: Replicas) -> None:
        super().__init__(rank)
        self._inbox, self._replicas = Inbox(self._link), replicas
        self._comparer = Comparer()
        self._sums = ShardSums(rank.emit, self._is_sharded)
        self._partial_loads = PartialLoadFinder(rank)
        self._is_following = True
        self._has_diverged = False
        # Whether random numbers have been drawn for shards, which sets the runs' RNG states apart.
        self._has_drawn_for_shards = False
        self._rounding = Rounding(replicas)
        self._faint_updates = FaintUpdateFinder(rank.emit)

    def before_random_draw(self) -> None:
        # Sharded initialisation consumes other random numbers, which would change the batches.
        if state := self._inbox.take(_BEFORE_THE_MODEL):
            state.restore()

    def _before_other_draw(self, lines: Lines) -> None:
        handles = [parameter.handle for parameter in self._inventory.parameters.values()]
        self._has_drawn_for_shards |= bool(self._draws.of([(p, p.grad) for p in handles]))
        if self._has_drawn_for_shards and (state := self._inbox.take(lines)):
            state.restore()

    def agree(self, question: str, answer: int) -> int:
        theirs: int | None = self._inbox.take(question)
        return answer if theirs is None else theirs

    def _before_collective(self, call: Call) -> torch.Tensor | None:
        if not self._is_following:
            return None
        return self._sums.own_part(call, self._inbox.take(call.key))

    def _is_sharded(self, tensor: torch.Tensor) -> bool:
        for name, parameter in self._inventory.parameters.items():
            if tensor.untyped_storage() in _storages(parameter.handle):
                return self._comparer.is_sharded(name)
        return False

    def before_update(self, optimizer: Optimizer) -> None:
        self._rounding.note_optimizer(optimizer)
        # State that was rounded at random in an earlier step goes into this step's update.
        if self._draws.of(optimizer.state):
            self._draws.start()

    def compare(self, point: ComparisonPoint) -> None:
        if not self._is_following:
            return
        shards = self._inbox.shards(point.kind)
        if point.kind == "start":
            self._comparer.learn_regions(shards.regions if shards else {})
        elif point.kind != "update" and not point.names:
            return
        measures = self._measure(shards, point, point.names)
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
        inventory = point.inventory
        differences = first_weights.weight_differences(inventory, measures)
        matched = [n for n in measures if n not in differences and self._comparer.is_sharded(n)]
        self._partial_loads.report(inventory, matched)
        theirs, ours = of_all_ranks(shards.draws), of_all_ranks(self._first_draws(point))
        redrawn = [n for n in ours if n in theirs and explain_a_difference(ours[n], theirs[n])]
        if redrawn:
            self._emit(Redrawn("start", tuple(redrawn), None))
        # Without FSDP, a program may load the weights on rank 0 alone.
        if unequal := [name for name in _mismatched(differences) if name not in redrawn]:
            again = self._as_on_rank_zero(shards, point, unequal)
            remaining = _mismatched(first_weights.weight_differences(inventory, again))
            for name in set(unequal).difference(remaining):
                del differences[name]
        self._check_for_obstacles(point, [n for n in _mismatched(differences) if n not in redrawn])
        # Weights that measured as identical are adopted too: each rank has compared only the region
        # of its leader's shard, and unseeded ranks differ everywhere else.
        self._adopt_weights(shards, point, measures)
        differences |= first_weights.adopt_buffers(inventory, shards.buffers)
        assert shards.random_state is not None
        shards.random_state.restore()
        self._sums.obstacle = None
        return differences

    def _follow_gradients(
        self, point: ComparisonPoint, shards: Shards, measures: Measures
    ) -> Differences:
        if point.kind == "backward":
            self._rounding.reduced_norms = point.norms
            self._draws.ignore_earlier_arrays()
            self._sums.gradient_norm = math.hypot(*point.norms.values())
            owners = (self._replicas.by_name[name].unit for name in point.norms)
            self._sums.has_unsharded_parameters = not all(owners)
        parameters = point.inventory.parameters
        drawn = self._take_draws({name: parameters[name].handle.grad for name in measures})
        point, measures = self._with_one_version(shards, point, measures)
        ranks = self._comparer.topology.data_parallel_size
        differences = self._rounding.in_gradients(point, measures, shards.reduced_in, ranks)
        differences = self._excusing_draws(point, differences, drawn)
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
        parameters = point.inventory.parameters
        drawn = self._take_draws({name: parameters[name].handle for name in measures})
        point, measures = self._with_one_version(shards, point, measures)
        differences = self._rounding.in_updates(point, measures)
        differences = self._excusing_draws(point, differences, drawn)
        self._faint_updates.after_update(point, self._rounding.reduced_norms)
        noisy = [name for name, difference in differences.items() if difference.is_noise]
        self._adopt_weights(shards, point, noisy)
        if self._has_drawn_for_shards and shards.random_state:
            shards.random_state.restore()
        self._sums.obstacle = None
        return differences

    def _take_draws(self, tensors: Mapping[str, torch.Tensor | None]) -> DrawsByName:
        drawn = self._draws.take(tensors)
        self._has_drawn_for_shards |= bool(drawn)
        return drawn

    def _excusing_draws(
        self, point: ComparisonPoint, differences: Differences, drawn: DrawsByName
    ) -> Differences:
        """Allows any finite difference in the tensors that random numbers went into."""
        if unequal := _mismatched(differences):
            drawn = of_all_ranks(drawn)
        names = [
            n for n, each in differences.items() if n in drawn and math.isfinite(each.distance)
        ]
        if names:
            self._emit(Redrawn(point.kind, tuple(names), min(drawn[names[0]]).location))
        self._check_for_obstacles(point, [name for name in unequal if name not in names])
        return differences | {n: replace(differences[n], tolerance=math.inf) for n in names}

    def _check_for_obstacles(self, point: ComparisonPoint, unequal: Collection[str]) -> None:
        """A first difference proves nothing after code that cannot work on whole tensors."""
        if point.kind == "backward":  # The program may yet average what is outside the units.
            unequal = [name for name in unequal if self._replicas.by_name[name].unit]
        if not unequal or self._has_diverged:
            return
        self._has_diverged = True
        parameters, indexed = point.inventory.parameters, self._replicas.facade.lender.indexed
        lines = []
        for name in unequal:
            storages = _storages(parameters[name].handle)
            lines += [indexed[storage] for storage in storages if storage in indexed][:1]
        reason = self._sums.obstacle
        if reason is None and len(lines) == len(unequal):
            place = f" at {lines[0]}" if lines[0] else ""
            reason = f"the program picks rows by their position in a shard{place}"
        if reason:
            self._emit(Unmirrored(reason, runs_differ=True))

    def _measure(
        self, shards: Shards | None, point: ComparisonPoint, names: Collection[str]
    ) -> Measures | None:
        parameters = point.inventory.parameters
        last_bits = {}
        if point.kind == "update":
            last_bits = {n: tolerance.last_bits(comparable(parameters[n]).dtype) for n in names}
        measures = self._comparer.measure(
            shards.values if shards else None,
            {name: parameters[name].shape for name in names},
            functools.partial(_value, point),
            point.norms,
            last_bits,
        )
        if measures is None:
            self._is_following = False
            self._inbox.link.close()
        if self._inbox.is_out_of_step:
            self._emit(OutOfStep())
        return measures

    def _with_one_version(
        self, shards: Shards, point: ComparisonPoint, measures: Measures
    ) -> tuple[ComparisonPoint, Measures]:
        """Where the reference's ranks have come apart, goes on with rank 0's tensor.

        Each rank compares only its leader's region. So ranks that each apply their own rate would
        all match, though the shards make up a tensor that no rank has.
        """
        split = [
            n for n, each in measures.items() if each.is_split and self._comparer.is_sharded(n)
        ]
        if not split:
            return point, measures
        norms = from_rank_zero({name: point.norms.get(name, 0.0) for name in split})
        point = replace(point, norms={**point.norms, **norms})
        return point, measures | self._as_on_rank_zero(shards, point, split)

    def _as_on_rank_zero(
        self, shards: Shards, point: ComparisonPoint, names: Collection[str]
    ) -> Measures:
        """Gives every rank the tensors of rank 0, and measures those."""
        for name in names:
            tensor = point.inventory.parameters[name].handle
            if point.kind in ("backward", "step"):
                tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                tensor = tensor.grad
            whole = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            dist.broadcast(whole.view(-1).view(torch.uint8), src=0, group=cpu_group())
            tensor.data.copy_(whole)
        return self._measure(shards, point, names) or {}

    def _adopt_weights(self, shards: Shards, point: ComparisonPoint, names: Iterable[str]) -> None:
        parameters = point.inventory.parameters
        targets = {name: comparable(parameters[name], parameters[name].handle) for name in names}
        self._comparer.adopt(shards.values, targets)


def _storages(parameter: torch.Tensor) -> list[torch.UntypedStorage]:
    """Those of the weight and of its gradient."""
    held = (each for each in (parameter, parameter.grad) if each is not None)
    return [each.untyped_storage() for each in held if not each.is_sparse]


def _mismatched(differences: Differences) -> list[str]:
    return [name for name, difference in differences.items() if not difference.is_noise]


def _value(point: ComparisonPoint, name: str) -> Array | None:
    """The weight or the gradient, whichever is compared at this point."""
    parameter = point.inventory.parameters[name]
    tensor = comparable(parameter) if point.kind in ("start", "update") else parameter.gradient()
    return None if tensor is None else as_array(tensor)
