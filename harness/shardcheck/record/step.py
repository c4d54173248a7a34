"""The record of the step that is under way on one rank, and the weights that it started from."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from shardcheck.data.trace import Sample, Step
from shardcheck.parallel.parameters import LocalParameter, local_part
from shardcheck.record.arrays import Array, as_array, comparable, digest, norm, sample
from shardcheck.record.autograd import constant_factors
from shardcheck.record.inventory import Inventory
from shardcheck.record.trees import tensors_in

Samples = dict[str, Sample]


class Snapshot:
    """One copy of this rank's weights as of the previous step, however many steps are run."""

    def __init__(self) -> None:
        self._weights: dict[str, Array] = {}
        self._regions: dict[str, object] = {}
        self._first_buffers: Samples = {}
        self._changed_buffers: frozenset[str] | None = None

    def start(self, inventory: Inventory, names: Collection[str]) -> tuple[Samples, Samples]:
        """Adds the named parameters. Returns samples of their weights, and of all buffers."""
        for name in names:
            region = inventory.parameters[name].region
            self._regions[name] = (region.start, region.size)
        self.copy_weights(inventory, names)
        self._first_buffers, self._changed_buffers = _sample_buffers(inventory), None
        return self.samples(names), self._first_buffers

    def copy_weights(self, inventory: Inventory, names: Collection[str]) -> None:
        for name in names:
            self._weights[name] = as_array(comparable(inventory.parameters[name])).copy()

    def samples(self, names: Collection[str]) -> Samples:
        return {name: sample(self._weights[name], self._regions[name]) for name in names}

    def distances(self, inventory: Inventory) -> dict[str, float]:
        """How far each local shard has moved since it was copied."""
        with np.errstate(all="ignore"):
            return {
                name: _distance(as_array(comparable(parameter)), self._weights[name])
                for name, parameter in inventory.parameters.items()
            }

    def changed_buffers(self, inventory: Inventory) -> frozenset[str]:
        """The buffers that the first step changed. Later steps reuse the answer."""
        if self._changed_buffers is None:
            self._changed_buffers = frozenset(
                name
                for name, now in _sample_buffers(inventory).items()
                if name not in self._first_buffers or now.digest != self._first_buffers[name].digest
            )
        return self._changed_buffers


@dataclass
class StepRecord:
    """Collects what will become a `Step`, whose fields of the same names are described there."""

    losses: list[tuple[float, list[float]]] = field(default_factory=list)
    """For each backward, the loss and its `constant_factors`."""
    has_scalar_loss: bool = False
    inputs: int | None = None
    reduced: dict[str, float] = field(default_factory=dict)
    applied: dict[str, float] = field(default_factory=dict)
    updates: int = 0
    """How many times an optimizer has stepped."""
    skipped: bool = False
    called: list[nn.Module] = field(default_factory=list)
    """The modules that the loop has called with gradients."""

    @property
    def is_complete(self) -> bool:
        return self.updates > 0 or self.skipped

    @property
    def is_under_way(self) -> bool:
        return bool(self.called) and not self.is_complete

    def add_inputs(self, inputs: object) -> None:
        """Folds a model's input data into the digest that shows whether two runs saw one batch."""
        for tensor in tensors_in(inputs):
            if not (tensor.requires_grad or tensor.is_meta or tensor.is_nested):
                self.inputs = digest(as_array(local_part(tensor)), self.inputs or 0)

    def add_loss(self, losses: Sequence[Tensor]) -> None:
        """An early stage of a pipeline calls backward on its output, which is no loss."""
        tensors = list(tensors_in(losses))
        is_scalar = any(tensor.numel() == 1 for tensor in tensors)
        if is_scalar and not self.has_scalar_loss:
            self.losses, self.has_scalar_loss = [], True
        if self.has_scalar_loss and not is_scalar:
            return
        value = sum(float(as_array(local_part(loss)).mean()) for loss in tensors)
        self.losses.append((value, list(constant_factors(tensors[0])) if tensors else []))

    def mean_loss(self) -> float:
        """The mean over micro-batches, undoing the program's own division by their number."""
        count = len(self.losses)
        undivided = []
        for value, factors in self.losses:
            products = itertools.accumulate(factors, operator.mul)
            is_divided = any(math.isclose(product * count, 1, rel_tol=1e-6) for product in products)
            undivided.append(value * count if is_divided else value)
        return sum(undivided) / count

    def to_step(self, changed_buffers: frozenset[str], loss_noise: float) -> Step:
        """It says nothing of the weights yet."""
        return Step(
            changed_buffers=changed_buffers,
            loss=self.mean_loss(),
            has_scalar_loss=self.has_scalar_loss,
            loss_noise=loss_noise,
            inputs=self.inputs,
            skipped=self.skipped,
            reduced=self.reduced,
            applied=self.applied,
            moved={},
            weights={},
        )


def gradient_norms(parameters: dict[str, LocalParameter]) -> dict[str, float]:
    """The norm of each local gradient. Parameters without a gradient are left out."""
    gradients = ((name, parameter.gradient()) for name, parameter in parameters.items())
    return {name: norm(as_array(found)) for name, found in gradients if found is not None}


def _distance(now: Array, before: Array) -> float:
    return norm(np.subtract(now, before, dtype=np.result_type(now, np.float32)))


def _sample_buffers(inventory: Inventory) -> Samples:
    return {name: sample(as_array(buffer)) for name, buffer in inventory.buffers().items()}
