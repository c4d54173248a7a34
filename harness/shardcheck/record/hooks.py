"""Monkey-patches torch so that the recorder sees the events of any training loop.

Global module hooks are not enough: they get no keyword arguments, and there are none for
`backward`, for loss scalers or for the application of FSDP.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from shardcheck.patching import override, patch, patched, when_imported
from shardcheck.record.autograd import is_split_backward

if TYPE_CHECKING:  # The recorder imports this module.
    from shardcheck.record.recorder import Recorder


def listen(recorder: "Recorder") -> None:
    _listen_to_passes(recorder)
    _listen_to_set_up(recorder)
    _listen_to_updates(recorder)
    when_imported("torch.distributed.pipelining.stage", _ignore_shape_inference, recorder)


def _listen_to_passes(recorder: "Recorder") -> None:
    call: Any = nn.Module._call_impl

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Recording would break the graph here.
            return call(module, *args, **kwargs)
        recorder.follow_thread(module)
        recorder.enter_module(module, (args, kwargs))
        output = None
        try:
            output = call(module, *args, **kwargs)
        finally:
            recorder.leave_module(module, output)
        return output

    override(nn.Module, "_call_impl", call_module)

    @patched(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, losses: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.before_backward(losses, kwargs.get("accumulate_grad") or is_split_backward())
        try:
            result = original(losses, *args, **kwargs)
        except BaseException:
            recorder.after_backward(completed=False)
            raise
        recorder.after_backward(completed=True)
        return result

    @patched(dist.ProcessGroup, "recv")
    def receive(original: Any, group: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tensors[0].is_floating_point():
            recorder.before_prefetch()
        return original(group, tensors, *args, **kwargs)

    @patched(FSDPModule, "unshard")
    def unshard(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder.before_prefetch()
        return original(*args, **kwargs)


def _ignore_shape_inference(stages: Any, recorder: "Recorder") -> None:
    """A stage learns its shapes by running the model and the loss on uninitialised tensors."""

    def infer(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(stages.PipelineStage, "_shape_inference"):
            # Older versions of torch keep what FSDP gathers here for the first step.
            recorder.before_prefetch()
        with recorder.tracing():
            return original(*args, **kwargs)

    for name in ("_prepare_forward_infra", "_prepare_backward_infra"):
        patch(stages.PipelineStage, name, infer)


def _listen_to_set_up(recorder: "Recorder") -> None:
    @patched(FullyShardedDataParallel, "__init__")
    def wrap_fsdp1(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        with recorder.applying_fsdp([module]):
            original(wrapper, module, *args, **kwargs)

    @patched(FSDPState, "init")
    def wrap_fsdp2(original: Any, state: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
        with recorder.applying_fsdp(modules):
            original(state, modules, *args, **kwargs)

    @patched(nn.Module, "to_empty")
    def to_empty(original: Any, module: nn.Module, **kwargs: Any) -> Any:
        with recorder.emptying(module):
            return original(module, **kwargs)

    @patched(nn.Module, "to")
    def to(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Moving to the meta device unties weights, as `to_empty` does.
        targets = (str(each) for each in (*args, *kwargs.values()) if not isinstance(each, Tensor))
        if "meta" not in targets:
            return original(module, *args, **kwargs)
        with recorder.emptying(module):
            return original(module, *args, **kwargs)

    @patched(DataLoader, "__iter__")
    def iterate(original: Any, loader: Any) -> Any:
        recorder.loading_data()
        return original(loader)


def _listen_to_updates(recorder: "Recorder") -> None:
    # `before_update` must fire as late as possible, when the gradients are final.
    patched_bases: set[type] = set()

    def base_step(original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        args = optimizer, *args
        if _stepping_base(optimizer):
            args, kwargs = last_hook(optimizer, args, kwargs) or (args, kwargs)
        return original(*args, **kwargs)

    def last_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # With a closure, as under Lightning, forward and backward run inside `step`.
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
        if closure is None:
            return recorder.before_update(optimizer)

        def run_closure() -> Any:
            loss = closure()
            recorder.before_update(optimizer)
            return loss

        if kwargs.get("closure"):
            return args, {**kwargs, "closure": run_closure}
        return (args[0], run_closure, *args[2:]), kwargs

    def before_update(optimizer: Optimizer, *_: object) -> None:
        # A subclass may clip or average before it calls `super().step()`, so wait for that call.
        if base := _stepping_base(optimizer):
            if base not in patched_bases:
                patched_bases.add(base)
                patch(base, "step", base_step)
            return
        # Global hooks like this one run before the optimizer's own hooks, which may still change
        # the gradients. So append one more hook to the optimizer's own.
        hooks: Any = optimizer._optimizer_step_pre_hooks
        hooks[__name__] = last_hook
        hooks.move_to_end(__name__)

    register_optimizer_step_pre_hook(before_update)
    register_optimizer_step_post_hook(lambda optimizer, *_: recorder.after_update(optimizer))

    @patched(Optimizer, "__init__")
    def build(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        recorder.follow_thread()
        recorder.optimizer_built(optimizer)

    def scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        recorder.loss_scaled(outputs, scaled)
        return scaled

    patch(GradScaler, "scale", scale)
    patch(ShardedGradScaler, "scale", scale)

    @patched(GradScaler, "step")
    def step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled():
            overflows = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
            if any(overflow.item() for overflow in overflows.values()):
                recorder.update_skipped()
        return result


def _stepping_base(optimizer: Optimizer) -> type | None:
    """The `torch.optim` base class, if a subclass overrides `step` and calls `super().step()`."""
    kind = type(optimizer)
    base = next(each for each in kind.__mro__ if each.__module__.startswith("torch.optim"))
    if base in (kind, Optimizer):
        return None
    step = inspect.unwrap(kind.step)
    is_overridden = not step.__module__.startswith("torch.optim")
    return base if is_overridden and {"super", "step"} <= set(step.__code__.co_names) else None
