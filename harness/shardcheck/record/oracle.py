"""The interface between the recorder and the oracles, which check a run's tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from shardcheck.data.events import Collective, Transfer
from shardcheck.data.trace import Point
from shardcheck.record.inventory import Inventory


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype that rounds the most."""
    return max(dtypes, key=epsilon)


@dataclass
class Precision:
    """The coarsest dtypes that the run has used. float64 stands for none seen so far."""

    autocast: torch.dtype = torch.float64
    policy: torch.dtype = torch.float64
    """The `param_dtype` of FSDP's mixed-precision policies."""
    reduce: torch.dtype = torch.float64
    """The dtype of the reductions during backward."""


@dataclass
class ComparisonPoint:
    """A moment at which some of a run's tensors can be checked."""

    kind: Point
    step: int
    inventory: Inventory
    precision: Precision
    names: Collection[str]
    """The FQNs of the parameters to check."""
    norms: Mapping[str, float]
    """The norms of this rank's gradients, or at "update" of its updates. Empty at "start"."""


class Oracle:
    """Knows what a run's tensors should be. Unlike a probe, an oracle may change the tensors.

    The methods are in the order of [Note: The life of a step].
    """

    needs_weights = True
    """Whether the trace should keep samples of the weights. They take memory in a long run."""

    def before_random_draw(self) -> None:
        """The program may be about to draw random numbers, and has not called a model yet."""

    def before_call(self, call: Collective | Transfer) -> None:
        """This rank is about to communicate, at any point of the step."""

    def agree(self, question: str, answer: int) -> int:
        """This run has settled something that the other run must do alike. Returns what holds."""
        return answer

    def before_next_model(self) -> None:
        """The module that is about to be called may be the next model to be checked."""

    def optimizer_built(self, optimizer: Optimizer) -> None: ...
    def before_fsdp(self) -> None: ...
    def before_new_model(self) -> None: ...
    def track(self, inventory: Inventory) -> None: ...

    def before_prefetch(self) -> None:
        """Weights are about to be gathered, or a stage's input received, ahead of a forward."""

    def before_forward(self) -> None: ...
    def after_evaluation(self) -> None: ...
    def before_backward(self) -> None: ...

    def after_backward(self) -> Collection[str]:
        """Returns the parameters whose gradients are not yet ready to be compared."""
        return ()

    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def after_step(self) -> None: ...
    def compare(self, point: ComparisonPoint) -> None: ...

    def loss_noise(self, precision: Precision) -> float:
        """The relative error by which a correct loss may differ from this oracle's."""
        return 0.0
