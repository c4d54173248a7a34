"""Sees an optimizer that has lost its state, or that has counted a step too many."""

import functools
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardcheck.data.facts import BlankOptimizer
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, patch, when_imported
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.probes.probe import Probe


class OptimizerStateProbe(Probe):
    """Sees an optimizer that has no moments at a step that should not be its first.

    Optimizers of one class over tensors of the same shapes count as one, so that the optimizer
    built after a restart is matched with the one before.
    """

    def set_up(self) -> None:
        self._backwards = 0
        # How many backward passes had run when each optimizer was built.
        self._built_after: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._with_moments: set[object] = set()
        self._suspects: dict[object, BlankOptimizer] = {}
        """By `_key`, the fact to emit if the optimizer has no moments at its next real step."""
        patch(nn.Module, "load_state_dict", self._load)
        when_imported("torch.distributed.checkpoint", lambda dcp: patch(dcp, "load", self._load))
        # The recorder reports only steps that follow a backward, and this probe needs all steps.
        register_optimizer_step_pre_hook(functools.partial(self._call, self._before_step))
        register_optimizer_step_post_hook(functools.partial(self._call, self._after_step))

    def _call(self, handler: Function, optimizer: Optimizer, *_: object) -> None:
        with self.own_code():
            handler(optimizer)

    def before_backward(self) -> None:
        self._backwards += 1

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._built_after[optimizer] = self._backwards

    def _load(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        for key in self._with_moments:
            self._suspects[key] = BlankOptimizer(True, current_user_line())
        return original(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer) -> None:
        if self._is_premature(optimizer):
            return
        if (fact := self._suspects.pop(_key(optimizer), None)) and not _has_moments(optimizer):
            counts = (state.get("step", 0) for state in _states(optimizer))
            if fact.was_restored or any(counts):
                self.emit(fact)

    def _after_step(self, optimizer: Optimizer) -> None:
        key = _key(optimizer)
        if self._is_premature(optimizer):
            self._suspects.setdefault(key, BlankOptimizer(False, current_user_line()))
        elif key not in self._with_moments and _has_moments(optimizer):
            self._with_moments.add(key)

    def _is_premature(self, optimizer: Optimizer) -> bool:
        """Whether no backward has run since the optimizer was built, as in a dummy step."""
        return self._backwards == self._built_after.get(optimizer)


def _key(optimizer: Optimizer) -> object:
    shapes = (tensor.shape for group in optimizer.param_groups for tensor in group["params"])
    return type(optimizer), *shapes


def _has_moments(optimizer: Optimizer) -> bool:
    values = (value for state in _states(optimizer) for value in state.values())
    tensors = (value for value in values if isinstance(value, Tensor) and value.ndim)
    return any(local_part(tensor).any() for tensor in tensors)


def _states(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [state for state in optimizer.state.values() if isinstance(state, dict)]
