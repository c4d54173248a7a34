"""Finds the parameters whose updates are too small for a wrong one to be told from rounding."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from shardcheck.data.facts import FaintUpdates
from shardcheck.oracles.reference import tolerance
from shardcheck.record.arrays import as_array, comparable
from shardcheck.record.oracle import ComparisonPoint


class FaintUpdateFinder:
    def __init__(self, emit: Callable[[object], None]) -> None:
        self._emit = emit
        self._stood_out: set[str] = set()
        self._faint: tuple[str, ...] = ()

    def after_update(self, point: ComparisonPoint, gradient_norms: Mapping[str, float]) -> None:
        faint = []
        for name, parameter in point.inventory.parameters.items():
            if name in self._stood_out or not (gradient_norms.get(name) or name in self._faint):
                continue
            if _stands_out(point.norms[name], comparable(parameter)):
                self._stood_out.add(name)
            else:
                faint.append(name)
        if tuple(faint) != self._faint:
            self._faint = tuple(faint)
            self._emit(FaintUpdates(self._faint))


def _stands_out(update: float, weight: Tensor) -> bool:
    """Whether an error of half of this update would exceed the last bits of some elements."""
    typical = update / math.sqrt(weight.numel() or 1)
    return bool(np.any(tolerance.last_bits(weight.dtype) * abs(as_array(weight)) < typical / 2))
