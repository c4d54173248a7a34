"""The oracles of the two launches. See [Note: The joined batch of a script]."""

import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from shardcheck.data.events import Ending
from shardcheck.data.joined import JoinedCompared, NotJoined
from shardcheck.data.trace import Difference
from shardcheck.errors import reason_of
from shardcheck.launch.rank import Rank
from shardcheck.oracles.joined.batches import (
    Batch,
    Collate,
    Position,
    by_position,
    intercept_batches,
    join,
    random_fingerprint,
)
from shardcheck.oracles.joined.shards import CannotJoin, Shard, assemble, empty_whole, locate
from shardcheck.oracles.reference.tolerance import GradientScale, gradient_tolerance
from shardcheck.parallel.parameters import LocalParameter, local_part
from shardcheck.patching import Function, patch
from shardcheck.record.arrays import Array, as_array, assign, comparable, digest, dot
from shardcheck.record.autograd import in_backward
from shardcheck.record.dropout import switch_off_dropout
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import ComparisonPoint, Oracle, coarsest
from shardcheck.record.trees import tensors_in


@dataclass
class FirstStep:
    """All that one process needs to know of one rank's first step."""

    shards: dict[str, Shard] = field(default_factory=dict)
    buffers: dict[str, Array] = field(default_factory=dict)
    batches: dict[Position, Batch] = field(default_factory=dict)
    inputs: list[tuple[int, int, int]] = field(default_factory=list)
    """For each training pass, the digest, rows and elements of the model's first input."""
    drew_random_numbers: bool = False
    dtype: torch.dtype = torch.float64
    """The coarsest in which it computed or reduced."""


class _Deterministic(Oracle):
    """Takes one step in which neither dropout nor batch statistics can tell batches apart."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._step = FirstStep()
        self._modules: set[nn.Module] = set()
        self._depth = 0
        # The state of the generators since the latest batch.
        self._random_state: int | None = None
        switch_off_dropout()
        patch(nn.Module, "_call_impl", self._call)
        intercept_batches(self._fetch)

    def track(self, inventory: Inventory) -> None:
        self._modules = set(inventory.paths)

    def _call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Only these layers: other modules choose their loss or their checkpointing by the mode.
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.training = False
        is_training_pass = not self._depth and torch.is_grad_enabled() and not in_backward()
        if is_training_pass and module in self._modules:
            tensors = (each for each in tensors_in((args, kwargs)) if each.ndim)
            if (first := next(tensors, None)) is not None and not first.requires_grad:
                values = as_array(local_part(first))
                self._step.inputs.append((digest(values), len(values), values.size))
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _fetch(self, position: Position, collate: Collate, samples: Any, is_batched: bool) -> Any:
        batch = self._make_batch(position, collate, samples, is_batched)
        self._random_state = random_fingerprint()
        return batch

    def _make_batch(
        self, position: Position, collate: Collate, samples: Any, is_batched: bool
    ) -> Any:
        raise NotImplementedError

    def before_backward(self) -> None:
        if self._random_state not in (None, random_fingerprint()):
            self._step.drew_random_numbers = True

    def _give_up(self, reason: str) -> None:
        self._rank.emit(NotJoined(reason))
        self._rank.end(Ending("finished"))


class RankOfMany(_Deterministic):
    """Writes its first step to `file`."""

    def __init__(self, rank: Rank, file: Path) -> None:
        super().__init__(rank)
        self._file = file.open("wb")  # Before the script's own writes are redirected.

    def _make_batch(
        self, position: Position, collate: Collate, samples: Any, is_batched: bool
    ) -> Any:
        try:
            self._step.batches[position], batch = Batch.collate(collate, samples, is_batched)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            self._give_up(f"a batch cannot be copied ({reason_of(error)})")
        return batch

    def compare(self, point: ComparisonPoint) -> None:
        parameters, step = point.inventory.parameters, self._step
        if point.kind == "start":
            for name in point.names:
                each = parameters[name]
                step.shards[name] = Shard(
                    each.shape, each.region, as_array(comparable(each)).copy()
                )
            buffers = point.inventory.buffers()
            step.buffers = {name: as_array(buffer).copy() for name, buffer in buffers.items()}
        elif point.kind == "step" and not self._file.closed:
            for name in point.names:
                if (gradient := parameters[name].gradient()) is not None:
                    step.shards[name].gradient = as_array(gradient)
            own = (parameters[name].weight().dtype for name in point.names)
            step.dtype = coarsest(*vars(point.precision).values(), *own)
            with self._file:
                pickle.dump(step, self._file)


class OneProcess(_Deterministic):
    """Takes the step that the ranks have written to `files`, and compares the gradients."""

    def __init__(self, rank: Rank, files: Sequence[Path]) -> None:
        super().__init__(rank)
        self._ranks: list[FirstStep] = [pickle.loads(file.read_bytes()) for file in files]
        self._batches = by_position([each.batches for each in self._ranks])
        self._shards: dict[str, list[Shard]] = {}
        if not self._batches:
            self._give_up("the script's batches do not come from a DataLoader")

    def _make_batch(
        self, position: Position, collate: Collate, samples: Any, is_batched: bool
    ) -> Any:
        if position not in self._batches:
            return collate(samples)
        try:
            return join(self._batches[position], collate)
        except (RuntimeError, ValueError) as error:
            self._give_up(f"the ranks' batches cannot be joined ({reason_of(error)})")

    def compare(self, point: ComparisonPoint) -> None:
        try:
            if point.kind == "start":
                self._take_weights(point)
            elif point.kind == "step":
                self._rank.emit(self._compare_gradients(point))
                self._rank.end(Ending("finished"))
        except CannotJoin as reason:
            self._give_up(str(reason))

    def _take_weights(self, point: ComparisonPoint) -> None:
        for name in point.names:
            parameter = point.inventory.parameters[name]
            weight = comparable(parameter)
            own = _whole(parameter, as_array(weight))
            held = [each.shards[name] for each in self._ranks if name in each.shards]
            if not held:
                raise CannotJoin(f"no rank has a parameter named {name}")
            self._shards[name] = [locate(name, shard, own) for shard in held]
            whole = assemble(name, self._shards[name])
            assign(weight, np.ascontiguousarray(parameter.region.of(whole)))
        for name, buffer in point.inventory.buffers().items():
            ours = as_array(buffer)
            theirs = next(
                (each.buffers[name] for each in self._ranks if name in each.buffers), ours
            )
            if theirs.shape == ours.shape and digest(theirs) != digest(ours):
                assign(buffer, theirs)

    def _compare_gradients(self, point: ComparisonPoint) -> JoinedCompared:
        if extra := {name for each in self._ranks for name in each.shards} - self._shards.keys():
            raise CannotJoin(f"one process has no parameter named {min(extra)}")
        sums = {name: self._measure(point.inventory.parameters[name], name) for name in point.names}
        squared, along, own = np.sum(list(sums.values()), axis=0).tolist()
        ranks, size = len(self._ranks), math.sqrt(own)
        dtype = coarsest(*(each.dtype for each in self._ranks))
        # The ranks' gradients are about independent, so each is larger than their mean.
        scale = GradientScale(1, size, summands=size * math.sqrt(ranks), neighbours=0, model=0)
        tolerance = gradient_tolerance(scale, ranks, dtype, dtype)
        excess = along / own if own else 0.0
        residual = math.sqrt(max(0.0, squared - excess * along))
        difference = Difference(math.sqrt(squared), tolerance, size, 1 + excess, residual)
        if not (size and math.isfinite(size)):
            raise CannotJoin("the gradient of the first step is zero, or not finite")
        if not difference.is_noise:
            self._require_the_same_step()
        share = tolerance**2 / len(sums)
        names = sorted((name for name in sums if sums[name][0] > share), key=lambda n: -sums[n][0])
        return JoinedCompared(difference, tuple(names))

    def _measure(self, parameter: LocalParameter, name: str) -> tuple[float, float, float]:
        """The squared norm of `theirs - ours`, its dot product with ours, and our squared norm."""
        gradient = parameter.gradient()
        ours = _whole(parameter, as_array(parameter.weight() * 0 if gradient is None else gradient))
        squared = along = compared = 0.0
        for shard in self._shards[name]:
            own = shard.region.of(ours)
            gap = -own if shard.gradient is None else shard.gradient.reshape(own.shape) - own
            squared, along = squared + dot(gap, gap), along + dot(gap, own)
            compared += own.size
        replicas = compared / ours.size if ours.size else 1
        return squared / replicas, along / replicas, dot(ours, ours)

    def _require_the_same_step(self) -> None:
        """A difference is a fault only if both computed the same thing of the same samples."""
        if any(each.drew_random_numbers for each in (self._step, *self._ranks)):
            raise CannotJoin("the step draws random numbers other than dropout's")
        theirs = {seen for each in self._ranks for seen in each.inputs}
        ours = set(self._step.inputs)
        # Padding changes the number of elements, and splitting a sequence that of the rows.
        if not ours or all(sum(i[n] for i in theirs) != sum(i[n] for i in ours) for n in (1, 2)):
            raise CannotJoin("one process gives the model other samples than the ranks do")


def _whole(parameter: LocalParameter, local: Array) -> Array:
    """One process holds all of a parameter, but FSDP1 flattens it."""
    whole = empty_whole(parameter.region, parameter.shape, local)
    part = parameter.region.of(whole)
    part[...] = local.reshape(part.shape)
    return whole
