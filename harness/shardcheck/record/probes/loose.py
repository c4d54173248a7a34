"""Follows the tensors that an optimizer trains although no model holds them, as a soft prompt."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.finding import Location
from shardcheck.data.state import LooseTensor
from shardcheck.parallel.parameters import region_of
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import as_array, digest
from shardcheck.record.probes.probe import Probe
from shardcheck.record.tensors import has_values, local_copy
from shardcheck.record.trees import tensors_in


@dataclass
class _Followed:
    number: int
    location: Location | None
    first: int
    seed: int
    gradient: int = 0
    is_per_sample: bool = False


class LooseProbe(Probe):
    """Only a tensor that backward reaches counts. A master copy of a shard, for one, does not."""

    def set_up(self) -> None:
        self._built_at: WeakKeyDictionary[Optimizer, Location | None] = WeakKeyDictionary()
        self._followed: dict[Tensor, _Followed] = {}
        self._reached: set[Tensor] = set()
        self._updated: dict[Tensor, None] = {}
        # The state of each outsider's gradient before this backward.
        self._before: dict[Tensor, tuple[int, int] | None] = {}
        # The shape of the first input of each training pass in this step.
        self._batches: list[tuple[int, ...]] = []
        self._is_entering = False

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._built_at[optimizer] = current_user_line()

    def before_forward(self) -> None:
        self._is_entering = True

    def enter(self, module: nn.Module, inputs: object) -> None:
        if self._is_entering:
            self._is_entering = False
            batch = next((each for each in tensors_in(inputs) if not each.is_nested), None)
            if batch is not None and batch.ndim:
                self._batches.append(tuple(batch.shape))

    def before_backward(self) -> None:
        weights = {each.handle for each in self.inventory.parameters.values()}
        groups = (group for optimizer in self._built_at for group in optimizer.param_groups)
        held = (tensor for group in groups for tensor in group["params"])
        self._before = {each: _state_of_gradient(each) for each in held if each not in weights}

    def after_backward(self) -> None:
        before, self._before = self._before, {}
        self._reached.update(t for t in before if _state_of_gradient(t) not in (None, before[t]))

    def before_update(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups if self._reached else ()
        for tensor in (tensor for group in groups for tensor in group["params"]):
            if tensor not in self._reached or tensor.grad is None or not has_values(tensor):
                continue
            if tensor not in self._followed:
                number, location = len(self._followed), self._built_at.get(optimizer)
                first, seed = _digest(tensor), torch.initial_seed()
                self._followed[tensor] = _Followed(number, location, first, seed)
            self._followed[tensor].gradient = _digest(tensor.grad)
            self._followed[tensor].is_per_sample = self._is_per_sample(tensor.grad)
            self._updated[tensor] = None

    def after_step(self) -> None:
        for tensor in self._updated:
            seen = self._followed[tensor]
            key = seen.number, tuple(tensor.shape), region_of(tensor)
            fact = LooseTensor(
                step=self.step,
                key=key,
                name=f"the optimizer's tensor of shape {tuple(tensor.shape)}",
                location=seen.location,
                first=seen.first,
                seed=seen.seed,
                digest=_digest(tensor),
                gradient=seen.gradient,
                is_per_sample=seen.is_per_sample,
            )
            self.emit(fact)
        self._reached, self._updated, self._batches = set(), {}, []

    def _is_per_sample(self, gradient: Tensor) -> bool:
        """As for a table of the samples' latent codes, or a perturbation of the batch."""
        values = as_array(local_copy(gradient))
        if not (values.ndim and self._batches):
            return False
        rows = int(np.any(values.reshape(len(values), -1), axis=1).sum())
        if rows < len(values):
            return rows in (self._batches[-1][0], sum(shape[0] for shape in self._batches))
        return any(values.shape[: len(shape)] == shape for shape in self._batches)


def _state_of_gradient(tensor: Tensor) -> tuple[int, int] | None:
    gradient = tensor.grad if tensor.is_leaf else None
    return None if gradient is None else (id(gradient), gradient._version)


def _digest(tensor: Tensor) -> int:
    return digest(as_array(local_copy(tensor)))
