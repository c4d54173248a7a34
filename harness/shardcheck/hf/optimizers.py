"""The values of `--optimizer`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn, optim

from shardcheck.errors import BadInput
from shardcheck.options import OPTIMIZERS
from shardcheck.parallel.parameters import local_part
from shardcheck.scenario import Resizable

EIGHT_BIT = "adamw-8bit"

_LEARNING_RATE = 1e-3
_VALUES_PER_SCALE = 256


class _EightBitState(optim.Optimizer):
    """Allocates the state of an 8-bit AdamW, whose fused kernel needs no other memory.

    It is for dry runs: it updates nothing.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not self.state[parameter]:
                    # Each of the two moments has a byte for a value, and a scale for a block.
                    size = local_part(parameter).numel()
                    self.state[parameter] = {
                        "moments": torch.zeros(2, size, dtype=torch.uint8),
                        "scales": torch.zeros(2, math.ceil(size / _VALUES_PER_SCALE)),
                    }


_CLASSES: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adamw-fused": partial(optim.AdamW, fused=True),
    EIGHT_BIT: _EightBitState,
    "sgd": optim.SGD,
    "sgd-momentum": partial(optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class NamedOptimizer(Resizable):
    """A scenario's `optimizer`."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in OPTIMIZERS:
            fix = f"choose from {', '.join(OPTIMIZERS)}."
            raise BadInput(f"{self.name!r} is not an optimizer.", fix)

    def __call__(self, model: nn.Module) -> optim.Optimizer:
        return _CLASSES[self.name](model.parameters(), lr=_LEARNING_RATE)
