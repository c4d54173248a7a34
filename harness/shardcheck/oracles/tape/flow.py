"""Decides where the true gradient goes on, and where the program means it to stop.

The program's own `detach()` and `no_grad` are honoured: they are part of its loss. Those inside
`torch.distributed` or a custom `Function` are not, since that code replaces autograd's work with
its own, which the tape checks. Nor does the gradient stop at a collective that autograd cannot
see. What comes out of one is marked, so that the replay can try it both ways.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from shardcheck.oracles.tape.graph import Copy, Exchange, Value
from shardcheck.oracles.tape.recording import Recording
from shardcheck.record.autograd import in_function_forward
from shardcheck.record.operators import inner_tensors, is_differentiable, is_strided

_PARALLEL_CODE = ("torch.distributed", "torch.nn.parallel")


class Flow:
    def __init__(self, recording: Recording, is_backward: bool = False) -> None:
        """With `is_backward` it follows a custom backward, where nothing requires a gradient."""
        self._recording, self._is_backward = recording, is_backward
        self.depth = 0
        """How many operators have been opened up around the one that is running."""
        self.functions: list[type] = []
        """The `autograd.Function`s whose forward is running, the innermost last."""
        self.no_grad_depth = 0
        """The program's own `no_grad` blocks inside a reentrant checkpoint, which has one too."""
        # By `_cdata`, the tensors that are constants in the operator or Function that is running.
        self._stopped: dict[int, Tensor] = {}

    @property
    def is_in_checkpoint(self) -> bool:
        return self.functions[-1:] == [CheckpointFunction]

    @property
    def is_programs_own(self) -> bool:
        """Whether the program has called the running operator directly, with autograd watching."""
        return not (self.depth or in_function_forward() or parallel_caller())

    def is_on_tape(self, tensor: Tensor) -> bool:
        """Whether it depends on a parameter, even if it has been detached."""
        if not is_strided(tensor) or tensor._cdata in self._stopped:
            return False
        return bool(self._recording.sources(tensor))

    def goes_through(self, tensor: Tensor) -> bool:
        """Whether the true gradient goes on through this input of the running operator."""
        return (self.depth > 0 or not self._stops(tensor, tensor)) and self.is_on_tape(tensor)

    def read(self, tensor: Tensor) -> Value:
        """A tensor that the gradient `goes_through`."""
        runs = self._recording.sources(tensor)
        if not tensor.requires_grad:
            return self._recording.read(tensor, any(run.record.is_unseen for run in runs))
        # After `x.detach().requires_grad_()`, the program may or may not call `x.backward(...)`.
        is_restarted = _is_input(tensor) and not isinstance(runs[0].record.node, Exchange)
        return self._recording.read(tensor, is_restarted and not self.depth)

    @contextlib.contextmanager
    def given(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        """Surrounds code in which nothing requires a gradient. Its arguments still say so."""
        before = self._stopped
        if not self.depth:
            self._stopped = dict(before)
            with self._recording.bookkeeping():
                for outer in arguments:
                    stopped = (each for each in inner_tensors(outer) if self._stops(outer, each))
                    self._stopped.update((each._cdata, each) for each in stopped)
        try:
            yield
        finally:
            self._stopped = before

    def viewed(self, base: Tensor, views: Sequence[Tensor], is_detach: bool) -> None:
        self._recording.viewed(base, views)
        if base._cdata in self._stopped:
            self._stopped.update((view._cdata, view) for view in views)
        if is_detach and self.is_in_checkpoint and not parallel_caller():
            self._recording.separate(views[0])

    def _stops(self, outer: Tensor, inner: Tensor) -> bool:
        """`inner` is the plain tensor that `outer` wraps, or `outer` itself."""
        if self._is_backward or not is_strided(inner):
            return False
        runs = self._recording.sources(inner)
        if outer.requires_grad and torch.is_grad_enabled():
            if not runs and inner.numel():
                self._adopt(inner, _is_input(outer))
            return False
        is_under_own_no_grad = self.no_grad_depth and self.is_in_checkpoint
        if not runs or (in_function_forward() and not is_under_own_no_grad) or parallel_caller():
            return False
        return not (torch.is_grad_enabled() and any(run.record.is_unseen for run in runs))

    def _adopt(self, tensor: Tensor, is_input: bool) -> None:
        """Puts a tensor on the tape that requires a gradient, and whose history is not there."""
        recording = self._recording
        if not is_input:
            recording.note_caveat("a tensor with a gradient was made out of the tape's sight")
        if is_differentiable(tensor):
            recording.add(Copy(inputs=[recording.constant(tensor)]), [tensor])


def is_custom(function: type) -> bool:
    """Whether an `autograd.Function` is not one of those with which torch does its own work."""
    return not function.__module__.startswith((*_PARALLEL_CODE, "torch.nn", "torch.utils"))


def parallel_caller() -> str:
    """The module of torch's parallel code that has called the running operator, or else "".

    Only the frames inside the innermost module call count: a pipeline also calls the user's model.
    The functions of `torch.distributed` itself do not, since they act for whoever calls them.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_call_impl":
        module: str = frame.f_globals.get("__name__", "")
        if module.startswith(_PARALLEL_CODE):
            if not module.endswith(("distributed_c10d", "c10d_logger")):
                return module
        elif not module.startswith(("torch.", "shardcheck.", "contextlib")):
            break
        frame = frame.f_back
    return ""


def _is_input(tensor: Tensor) -> bool:
    """Whether autograd's history of a tensor ends at a leaf that is no parameter."""
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad and not isinstance(base, nn.Parameter)
