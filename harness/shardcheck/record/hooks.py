"""Lets a listener see any training loop, by patching torch in place.

Global module hooks are not enough: they get no keyword arguments, and there are none for
`backward`, for loss scalers or for the application of FSDP.
"""

import inspect
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from shardcheck.patching import caller, override, patch, patched
from shardcheck.patching.user_code import module_of


class Listener(Protocol):
    def enter_module(self, module: nn.Module, inputs: object) -> None: ...
    def leave_module(self, module: nn.Module, output: object) -> None: ...
    def before_backward(self, losses: Sequence[Tensor], accumulates: bool) -> None: ...
    def after_backward(self, completed: bool) -> None: ...
    def applying_fsdp(self, modules: Sequence[nn.Module]) -> AbstractContextManager[None]: ...
    def emptying(self, module: nn.Module) -> AbstractContextManager[None]: ...
    def optimizer_built(self, optimizer: Optimizer) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def loss_scaled(self, loss: object, scaled: object) -> None: ...
    def update_skipped(self) -> None: ...
    def loading_data(self) -> None: ...
    def summed(self, part: Tensor, total: Tensor) -> None: ...


def listen(listener: Listener) -> None:
    _listen_to_passes(listener)
    _listen_to_set_up(listener)
    _listen_to_updates(listener)
    _listen_to_sums(listener)


def _listen_to_passes(listener: Listener) -> None:
    call: Any = nn.Module._call_impl

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        listener.enter_module(module, (args, kwargs))
        output = None
        try:
            output = call(module, *args, **kwargs)
        finally:
            listener.leave_module(module, output)
        return output

    override(nn.Module, "_call_impl", call_module)

    @patched(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, losses: Any, *args: Any, **kwargs: Any) -> Any:
        listener.before_backward(losses, kwargs.get("accumulate_grad", False))
        try:
            result = original(losses, *args, **kwargs)
        except BaseException:
            listener.after_backward(completed=False)
            raise
        listener.after_backward(completed=True)
        return result


def _listen_to_set_up(listener: Listener) -> None:
    @patched(FullyShardedDataParallel, "__init__")
    def wrap_fsdp1(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        with listener.applying_fsdp([module]):
            original(wrapper, module, *args, **kwargs)

    @patched(FSDPState, "init")
    def wrap_fsdp2(original: Any, state: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
        with listener.applying_fsdp(modules):
            original(state, modules, *args, **kwargs)

    @patched(nn.Module, "to_empty")
    def to_empty(original: Any, module: nn.Module, **kwargs: Any) -> Any:
        with listener.emptying(module):
            return original(module, **kwargs)

    @patched(nn.Module, "to")
    def to(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Moving to the meta device unties weights, as `to_empty` does.
        targets = (each for each in (*args, *kwargs.values()) if not isinstance(each, Tensor))
        if "meta" not in map(str, targets):
            return original(module, *args, **kwargs)
        with listener.emptying(module):
            return original(module, *args, **kwargs)

    @patched(DataLoader, "__iter__")
    def iterate(original: Any, loader: Any) -> Any:
        listener.loading_data()
        return original(loader)


def _listen_to_sums(listener: Listener) -> None:
    @patched(dist, "all_reduce")
    def all_reduce(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        package = module_of(caller(sys._getframe())).partition(".")[0]
        is_statistic = type(tensor) is Tensor and tensor.is_floating_point() and tensor.ndim < 2
        if package in ("shardcheck", "torch") or not is_statistic:
            return original(tensor, *args, **kwargs)
        part = tensor.detach().clone()
        if (pending := original(tensor, *args, **kwargs)) is None:
            listener.summed(part, tensor)
        return pending


def _listen_to_updates(listener: Listener) -> None:
    inner_steps: set[type] = set()

    def inner_step(original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if _stepping_base(optimizer):
            listener.before_update(optimizer)
        return original(optimizer, *args, **kwargs)

    def before_update(optimizer: Optimizer, *_: object) -> None:
        # A subclass may clip or average before it calls `super().step()`.
        if base := _stepping_base(optimizer):
            if base not in inner_steps:
                inner_steps.add(base)
                patch(base, "step", inner_step)
            return
        # Global hooks come first, and the optimizer's own may still change the gradients.
        hooks: Any = optimizer._optimizer_step_pre_hooks
        hooks[__name__] = lambda stepping, *_: listener.before_update(stepping)
        hooks.move_to_end(__name__)

    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(lambda optimizer, *_: listener.after_update(optimizer))

    @patched(Optimizer, "__init__")
    def build(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        listener.optimizer_built(optimizer)

    def scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        listener.loss_scaled(outputs, scaled)
        return scaled

    patch(GradScaler, "scale", scale)
    patch(ShardedGradScaler, "scale", scale)

    @patched(GradScaler, "step")
    def step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled():
            overflows = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
            if any(overflow.item() for overflow in overflows.values()):
                listener.update_skipped()
        return result


def _stepping_base(optimizer: Optimizer) -> type | None:
    """torch's own class, if the optimizer is a subclass whose `step` calls that class's."""
    kind = type(optimizer)
    base = next(each for each in kind.__mro__ if each.__module__.startswith("torch.optim"))
    if base in (kind, Optimizer):
        return None
    step = inspect.unwrap(kind.step)
    is_own = not step.__module__.startswith("torch.optim")
    return base if is_own and {"super", "step"} <= set(step.__code__.co_names) else None
