"""Watches what a script's own loop does with its losses, gradients and checkpoints."""

import functools
import inspect
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardcheck.data.facts import BlankOptimizer, Clipped, TokensWeighed
from shardcheck.data.finding import Location
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, patch, when_imported
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.probes.probe import Emit, Probe


class ClippingProbe(Probe):
    """Notes the line that clips with `torch.nn.utils`, which knows nothing of FSDP1."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        patch(nn.utils, "clip_grad_norm_", self._clip)

    def _clip(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.tell(Clipped(current_user_line()))
        return original(*args, **kwargs)


class TokenWeightProbe(Probe):
    """The gradient that reaches a loss shows its weight, whatever rescales it on the way."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        for name in ("cross_entropy", "nll_loss"):
            _patch_scriptable(name, self._loss)

    def _loss(self, original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()
        target, ignored = given.arguments["target"], given.arguments["ignore_index"]
        is_plain = given.arguments["weight"] is None and not isinstance(result, DTensor)
        if result.requires_grad and is_plain and not target.is_floating_point():
            is_sum = given.arguments["reduction"] == "sum"
            location = current_user_line()
            result.register_hook(
                functools.partial(self._weigh, target != ignored, is_sum, location)
            )
        return result

    def _weigh(
        self, counted: Tensor, is_sum: bool, location: Location | None, gradient: Tensor
    ) -> None:
        if not gradient.ndim:
            count = int(counted.sum())
            self._emit(TokensWeighed(count, gradient.item() * (count if is_sum else 1), location))
        elif len((weights := gradient[counted & (gradient != 0)]).unique()) == 1:
            self._emit(TokensWeighed(len(weights), weights.double().sum().item(), location))


def _patch_scriptable(name: str, wrapper: Function) -> None:
    original = getattr(nn.functional, name)
    patch(nn.functional, name, wrapper)
    # TorchScript compiles whatever this method returns, and cannot compile a wrapper.
    getattr(nn.functional, name).__prepare_scriptable__ = lambda: original


class OptimizerStateProbe(Probe):
    """Optimizers of one class, over tensors of the same shapes, count as one across a restart."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._backwards = 0
        self._built_after: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._with_moments: set[object] = set()
        self._suspects: dict[object, BlankOptimizer] = {}
        """What to say of each, should it have no moments at its next real step."""
        patch(nn.Module, "load_state_dict", self._load)
        when_imported("torch.distributed.checkpoint", lambda dcp: patch(dcp, "load", self._load))
        # The recorder passes on only the steps that follow a backward, and these are the others.
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_step(optimizer))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._after_step(optimizer))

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
                self._emit(fact)

    def _after_step(self, optimizer: Optimizer) -> None:
        key = _key(optimizer)
        if self._is_premature(optimizer):
            self._suspects.setdefault(key, BlankOptimizer(False, current_user_line()))
        elif key not in self._with_moments and _has_moments(optimizer):
            self._with_moments.add(key)

    def _is_premature(self, optimizer: Optimizer) -> bool:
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
