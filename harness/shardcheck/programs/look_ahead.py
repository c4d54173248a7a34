"""Finishes building a model on the meta device, to learn its whole size without making it.

The code that builds the model is running already, somewhere up the stack. It is left to go on,
under a mode that sends its large tensors to the meta device.
"""

import os
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import OUR_FOLDER, runs_users_code, stack

LARGE = 1 << 16
"""Tensors of fewer elements are made for real, since a constructor may read their values."""
_FACTORIES = frozenset({torch.empty, torch.full, torch.ones, torch.rand, torch.randn, torch.zeros})
_PATIENCE = 10
"""Seconds to wait for a fork, which hangs if the constructor calls a collective."""


class _LargeOnMeta(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.clone and args[0].numel() >= LARGE:  # `deepcopy` calls it.
            return torch.empty_like(args[0], device="meta")
        if func in _FACTORIES:
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() >= LARGE:
                return on_meta
        return func(*args, **kwargs)


def constructors() -> Iterator[FrameType]:
    """The running constructors of modules, the innermost first."""
    for frame in stack():
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module):
            yield frame


def finish_on_meta(then: Callable[[bool], NoReturn], last: FrameType | None = None) -> None:
    """Lets the caller go on until the model is first used, or until the frame `last` returns.

    `then` is called in place of what would come next, and is told whether the model is complete.
    It is not if its construction raised.
    """
    running = [frame for frame in stack() if not frame.f_code.co_filename.startswith(OUR_FOLDER)]
    if last is None:
        last = next(filter(runs_users_code, reversed(running)), running[0])

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        if event == "exception" and not issubclass(value[0], StopIteration):
            then(False)
        if event == "return" and frame is last:
            then(True)
        return trace

    def use(method: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not any(constructors()):
            then(True)
        return method(*args, **kwargs)

    # Wrapping, optimizers, `to` and a forward pass each go through one of these.
    for name in ("named_modules", "_apply", "_call_impl", "load_state_dict"):
        patch(nn.Module, name, use)
    ExitStack().enter_context(_LargeOnMeta())
    sys.settrace(lambda *_: None)  # A frame's own `f_trace` is only called while this is set.
    for frame in running:
        frame.f_trace = trace


def in_a_fork(constructor: FrameType, measure: Callable[[], int]) -> int | None:
    """What `measure` will say once the running `constructor` has returned; 0 if that is unknown.

    The fork that finds it out gets None, and must return to the constructor.
    """
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork beside threads.
        child = os.fork()
    if not child:

        def tell(_is_complete: bool) -> NoReturn:
            os.write(writing, str(measure()).encode())
            os._exit(0)

        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        finish_on_meta(tell, constructor)
        return None
    os.close(writing)
    try:
        has_answered = select.select([reading], [], [], _PATIENCE)[0]
        return int(os.read(reading, 64) or 0) if has_answered else 0
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
