"""Adds up one rank's numbers for the step that is under way."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from shardcheck.data.trace import Sample, Step
from shardcheck.parallel.parameters import LocalParameter, local_part
from shardcheck.record.arrays import Array, as_array, digest, norm, sample
from shardcheck.record.autograd import constant_factors
from shardcheck.record.inventory import Inventory
from shardcheck.record.trees import tensors_in


@dataclass
class OpenStep:
    losses: list[tuple[float, list[float]]] = field(default_factory=list)
    """Each backward's loss, and the constants that it was last multiplied by."""
    inputs: int | None = None
    reduced: dict[str, float] = field(default_factory=dict)
    applied: dict[str, float] = field(default_factory=dict)
    updates: int = 0
    skipped: bool = False

    @property
    def is_complete(self) -> bool:
        return self.updates > 0 or self.skipped

    def add_inputs(self, inputs: object) -> None:
        for tensor in tensors_in(inputs):
            if not (tensor.requires_grad or tensor.is_meta or tensor.is_nested):
                self.inputs = digest(as_array(local_part(tensor)), self.inputs or 0)

    def add_loss(self, losses: Sequence[Tensor]) -> None:
        tensors = list(tensors_in(losses))
        value = sum(float(as_array(local_part(loss)).mean()) for loss in tensors)
        self.losses.append((value, list(constant_factors(tensors[0])) if tensors else []))

    def mean_loss(self) -> float:
        """Over micro-batches, undoing the program's own division by their number."""
        count = len(self.losses)

        def undivided(value: float, factors: list[float]) -> float:
            products = itertools.accumulate(factors, operator.mul)
            is_divided = any(math.isclose(product * count, 1, rel_tol=1e-6) for product in products)
            return value * count if is_divided else value

        return sum(itertools.starmap(undivided, self.losses)) / count


class Ledger:
    """Holds one copy of this rank's weights, however many steps are run."""

    def __init__(self) -> None:
        self.step = OpenStep()
        self._weights: dict[str, Array] = {}
        self._regions: dict[str, object] = {}
        self._buffers: dict[str, Sample] = {}
        self._changed_buffers: frozenset[str] | None = None

    def open(self, inventory: Inventory, names: Collection[str]) -> dict[str, Sample]:
        for name in names:
            region = inventory.parameters[name].region
            self._regions[name] = (region.start, region.size)
        return self._keep_weights(inventory, names)

    def buffers(self, inventory: Inventory) -> dict[str, Sample]:
        self._buffers, self._changed_buffers = _sample_buffers(inventory), None
        return self._buffers

    def movement(self, inventory: Inventory) -> dict[str, float]:
        with np.errstate(all="ignore"):
            return {
                name: _distance(as_array(parameter.weight()), self._weights[name])
                for name, parameter in inventory.parameters.items()
            }

    def close(self, inventory: Inventory, moved: dict[str, float], loss_noise: float) -> Step:
        if self._changed_buffers is None:
            self._changed_buffers = frozenset(
                name
                for name, now in _sample_buffers(inventory).items()
                if name not in self._buffers or now.digest != self._buffers[name].digest
            )
        step, self.step = self.step, OpenStep()
        return Step(
            loss=step.mean_loss(),
            loss_noise=loss_noise,
            inputs=step.inputs,
            skipped=step.skipped,
            reduced=step.reduced,
            applied=step.applied,
            moved=moved,
            weights=self._keep_weights(inventory, inventory.parameters),
            changed_buffers=self._changed_buffers,
        )

    def _keep_weights(self, inventory: Inventory, names: Collection[str]) -> dict[str, Sample]:
        for name in names:
            self._weights[name] = as_array(inventory.parameters[name].weight()).copy()
        return {name: sample(self._weights[name], self._regions[name]) for name in names}


def gradient_norms(parameters: dict[str, LocalParameter]) -> dict[str, float]:
    gradients = ((name, parameter.gradient()) for name, parameter in parameters.items())
    return {name: norm(as_array(found)) for name, found in gradients if found is not None}


def _distance(now: Array, before: Array) -> float:
    return norm(np.subtract(now, before, dtype=np.result_type(now, np.float32)))


def _sample_buffers(inventory: Inventory) -> dict[str, Sample]:
    return {name: sample(as_array(buffer)) for name, buffer in inventory.buffers().items()}
