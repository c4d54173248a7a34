"""The dispatch mode that tapes operators, and decides where the gradient is meant to stop.

The program's own `detach()` and `no_grad` are honoured: they are part of its loss. Those inside
`torch.distributed` or a custom `Function` are not, since that code replaces autograd's work with
its own, which the tape checks. Nor does the gradient stop at a collective that autograd cannot
see. What comes out of one is marked, so that the replay can try it both ways.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointFunction

from shardcheck.oracles.tape.edits import GradientEdits
from shardcheck.oracles.tape.exchange import COLLECTIVES, SUMS
from shardcheck.oracles.tape.graph import (
    CannotFollow,
    Copy,
    Exchange,
    Input,
    Operator,
    Overwrite,
    Value,
    View,
)
from shardcheck.oracles.tape.memory import storage_id
from shardcheck.oracles.tape.operators import (
    Args,
    Kwargs,
    by_name,
    has_gradient,
    out_arguments,
    tensors_of,
    written_by,
)
from shardcheck.oracles.tape.recording import Recording
from shardcheck.patching.user_code import current_user_line, user_lines
from shardcheck.record.autograd import in_function_forward

# These take only a shape, a dtype and a device from their argument.
_NO_VALUES = {
    f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
}
_NO_VALUES |= {f"new_{name}" for name in ("empty", "empty_strided", "full", "ones", "zeros")}
_COPIES = ("clone", "_to_copy")
_PARALLEL_CODE = ("torch.distributed", "torch.nn.parallel")


class TapeMode(TorchDispatchMode):
    """Runs every operator unchanged. If it cannot tape one, it sets `lost` and tapes no more."""

    supports_higher_order_operators = True

    def __init__(self, recording: Recording, call_key: Callable[[], Hashable]) -> None:
        """`call_key` names the collective that has been called last."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = recording
        self.edits: GradientEdits | None = None
        self.functions: list[type] = []
        """The custom Functions whose forward is running, the innermost last."""
        self.no_grad_depth = 0
        """The program's own `no_grad` blocks inside a reentrant checkpoint, which has one too."""
        self.is_backward = False
        """It tapes a custom backward, where nothing requires a gradient."""
        self.exchanges = 0
        self.lost: str | None = None
        self.caveat: str | None = None
        self._call_key = call_key
        self._depth = 0
        self._is_handing_over = False
        # By `_cdata`, the tensors that are constants in the operator or Function that is running.
        self._stopped: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while it tapes, and the wrapper would import dynamo.

    @property
    def is_installed(self) -> bool:
        """On this thread."""
        stack = range(torch._C._len_torch_dispatch_stack())
        return any(torch._C._get_dispatch_stack_at(index) is self for index in stack)

    @property
    def is_in_checkpoint(self) -> bool:
        return self.functions[-1:] == [CheckpointFunction]

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Tensors come in more kinds than the tape knows. None of them may crash the program."""
        try:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                yield
        except CannotFollow as error:
            self.lost = self.lost or str(error)
        except (RuntimeError, NotImplementedError) as error:
            self.lost = self.lost or f"a tensor cannot be read ({str(error).splitlines()[0]})"

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_handing_over:
            self._is_handing_over = False
            return NotImplemented
        if self.lost or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        given = tensors_of((*args, *kwargs.values()) if kwargs else args)
        if not given or any(tensor.is_meta or type(tensor) is FakeTensor for tensor in given):
            return op(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass, given)):
            return self._open_subclass(op, args, kwargs, given)
        if op.namespace == "c10d":
            return self._collective(op, args, kwargs)
        if op.namespace != "aten" and op._opname != "wait_tensor":
            return self._open_custom(op, args, kwargs, given)
        if _has_no_values(op):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs, given)
        return self._functional(op, args, kwargs, given)

    # Operators that are taped by what they do inside.

    def _open_subclass(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        """A DTensor's operator, for example, is local operators and collectives."""
        with self._inside(given):
            self._is_handing_over = True
            return op(*args, **kwargs)

    def _open_custom(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        """Functional collectives, FSDP's copies, and operators that the replay would not have."""
        backend = DispatchKey.CUDA if any(tensor.is_cuda for tensor in given) else DispatchKey.CPU
        for key in (backend, DispatchKey.CompositeExplicitAutograd):
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                with self._inside(given):
                    return op._op_dk(key, *args, **kwargs)
        return op(*args, **kwargs)

    @contextlib.contextmanager
    def _inside(self, given: Sequence[Tensor]) -> Iterator[None]:
        with self.given(given):
            self._depth += 1
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                yield
            finally:
                torch._C._pop_torch_dispatch_stack(None)
                self._depth -= 1
                self._is_handing_over = False

    @contextlib.contextmanager
    def given(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        """Surrounds code in which nothing requires a gradient. Its arguments still say so."""
        before = self._stopped
        if not self._depth:
            self._stopped = dict(before)
            with self.bookkeeping():
                for outer in arguments:
                    stopped = (each for each in inner_tensors(outer) if self._stops(outer, each))
                    self._stopped.update((each._cdata, each) for each in stopped)
        try:
            yield
        finally:
            self._stopped = before

    # ATen operators.

    def _functional(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        random_state = _random_state(op, given)
        result = op(*args, **kwargs)
        if not (outputs := tensors_of(result)):
            return result
        with self.bookkeeping():
            # `contiguous` and `reshape` claim to be views even when they copy, so look.
            if _is_strided(given[0], outputs[0]) and storage_id(outputs[0]) == storage_id(given[0]):
                self._viewed(op, given[0], outputs)
                return result
            if self.edits:
                self.edits.operator(op, args, kwargs, outputs)
            if not any(map(has_gradient, outputs)):
                return result
            flows = [self.flows(tensor) for tensor in given]
            if op._opname in _COPIES and torch.is_grad_enabled() and not self._depth:
                # As in `send(x.detach().clone())`. Any other reader still finds it detached.
                flows = [_is_strided(given[0]) and bool(self.recording.sources(given[0]))]
            if any(flows):
                node = self._operator(op, args, kwargs, given, flows)
                node.random_state = random_state
                self._add(node, given, outputs)
        return result

    def _viewed(self, op: Any, base: Tensor, views: Sequence[Tensor]) -> None:
        self.recording.viewed(base, views)
        if base._cdata in self._stopped:
            self._stopped.update((view._cdata, view) for view in views)
        if self.is_in_checkpoint and op is torch.ops.aten.detach.default and not _caller():
            self.recording.separate(views[0])

    def _in_place(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        targets = written_by(op, args, kwargs)
        is_copy = op._opname in ("copy_", "_foreach_copy_")
        # For each target that is overwritten behind autograd's back, what it was before.
        hidden: dict[Tensor, Value] = {}
        copies: list[Value | None] = []
        node = None
        with self.bookkeeping():
            for target in targets:
                if (
                    _is_strided(target)
                    and self.recording.sources(target)
                    and not self.flows(target)
                ):
                    hidden[target] = self.recording.read(target)
            if is_copy:
                copies = [self._read(t) if self.flows(t) else None for t in tensors_of(args[1])]
            elif any(flows := [self.flows(tensor) for tensor in given]):
                node = self._operator(op, args, kwargs, given, flows)
                node.random_state = _random_state(op, given)
        result = op(*args, **kwargs)
        if self.lost:
            return result
        with self.bookkeeping():
            if self.edits:
                self.edits.operator(op, args, kwargs, targets)
            if node:
                self._add(node, given, tensors_of(result) or targets)
            for index, target in enumerate(targets if node is None else ()):
                if copies and (source := copies[index]) is not None:
                    self._add(Copy(inputs=[source]), given, [target])
                elif target in hidden:
                    inputs = [hidden[target], self.recording.constant(target)]
                    self.recording.add(Overwrite(inputs=inputs), [target])
                elif _is_strided(target):
                    self.recording.erase(target)
        return result

    def _operator(
        self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor], flows: Sequence[bool]
    ) -> Operator:
        flowing = {id(tensor) for tensor, does in zip(given, flows, strict=True) if does}
        inputs: list[Value] = []

        def encode(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [encode(item) for item in value]
            if isinstance(value, torch.Generator):
                return value.clone_state()
            if not isinstance(value, Tensor):
                return value
            is_flowing = id(value) in flowing
            inputs.append(self._read(value) if is_flowing else self.recording.constant(value))
            return Input(len(inputs) - 1)

        # Autograd refuses `out=`, so the replay leaves it out.
        outs = out_arguments(op)
        kept = {name: encode(value) for name, value in kwargs.items() if name not in outs}
        name = op._opname, "" if outs else op._overloadname
        return Operator(name, encode(args), kept, inputs=inputs)

    def _add(
        self, node: Operator | Copy, given: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        if not _is_strided(*outputs):
            raise CannotFollow(f"a tensor has the layout {outputs[0].layout}")
        node.location = current_user_line()
        if isinstance(node, Operator) and outputs[0].numel() == 1:
            node.callers = user_lines()
        is_dropped = any(isinstance(each, View) and each.is_dropped for each in node.inputs)
        is_unseen = is_dropped and not any(tensor.requires_grad for tensor in given)
        self.recording.add(node, outputs, is_unseen)

    # Where the gradient goes.

    def flows(self, tensor: Tensor) -> bool:
        """Whether the true gradient goes on through this input of the operator that is running."""
        if not _is_strided(tensor) or tensor._cdata in self._stopped:
            return False
        if self._depth:
            return bool(self.recording.sources(tensor))
        return not self._stops(tensor, tensor) and bool(self.recording.sources(tensor))

    def _stops(self, outer: Tensor, inner: Tensor) -> bool:
        """Whether the program means the gradient to stop at a tensor that is on the tape."""
        if self.is_backward or not _is_strided(inner):
            return False
        runs = self.recording.sources(inner)
        if outer.requires_grad and torch.is_grad_enabled():
            if not runs and inner.numel():
                self._adopt(inner, _is_input(outer))
            return False
        is_in_function = in_function_forward() and not (
            self.no_grad_depth and self.is_in_checkpoint
        )
        if not runs or is_in_function or _caller():
            return False
        return not (torch.is_grad_enabled() and any(run.record.is_unseen for run in runs))

    def _adopt(self, tensor: Tensor, is_input: bool) -> None:
        """Puts a tensor on the tape that requires a gradient, and whose history is not there."""
        if not is_input:
            self.note_caveat("a tensor that requires a gradient was made out of the tape's sight")
        if has_gradient(tensor):
            self.recording.add(Copy(inputs=[self.recording.constant(tensor)]), [tensor])

    def note_caveat(self, what: str) -> None:
        if self.caveat is None:
            line = current_user_line()
            self.caveat = f"{what}, at {line}" if line else what

    def _read(self, tensor: Tensor) -> Value:
        runs = self.recording.sources(tensor)
        if not tensor.requires_grad:
            return self.recording.read(tensor, any(run.record.is_unseen for run in runs))
        # After `x.detach().requires_grad_()`, the program may or may not call `x.backward(...)`.
        is_restarted = _is_input(tensor) and not isinstance(runs[0].record.node, Exchange)
        return self.recording.read(tensor, is_restarted and not self._depth)

    # Collectives.

    def _collective(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if (roles := COLLECTIVES.get(op._opname)) is None:
            return op(*args, **kwargs)
        sent = tensors_of(args[roles.reads]) if roles.reads is not None else []
        received = tensors_of(args[roles.writes]) if roles.writes is not None else []
        node, is_raw = None, False
        with self.bookkeeping():
            caller = _caller()
            is_raw = not (self._depth or in_function_forward() or caller)
            inputs = self._sent(op._opname, sent, received, is_raw)
            if inputs is not None:
                node = self._exchange(op, by_name(op, args, kwargs), inputs, caller)
        result = op(*args, **kwargs)
        with self.bookkeeping():
            if node:
                node.key = self._call_key()
                self.exchanges += any(isinstance(each, View) for each in node.inputs)
                self.recording.add(node, received, is_unseen=is_raw)
                return result
            for tensor in filter(_is_strided, received):
                self.recording.erase(tensor)
        return result

    def _sent(
        self, name: str, sent: Sequence[Tensor], received: Sequence[Tensor], is_raw: bool
    ) -> list[Value] | None:
        """The inputs of a collective, or None if it has no part in any rank's loss."""
        if not _is_strided(*sent, *received):
            return None
        live = [t._cdata not in self._stopped and bool(self.recording.sources(t)) for t in sent]
        if self.edits and not any(live) and self.edits.collective(sent, received):
            return None
        if not (any(live) or any(map(has_gradient, (*sent, *received)))):
            return None
        # A detached tensor that is summed is a statistic. One that is gathered may be a mistake.
        if is_raw and name in SUMS:
            live = [self.flows(tensor) for tensor in sent]
        read, constant = self.recording.read, self.recording.constant
        return [read(t) if is_live else constant(t) for t, is_live in zip(sent, live, strict=True)]

    def _exchange(self, op: Any, given: Kwargs, inputs: list[Value], caller: str) -> Exchange:
        group = dist.ProcessGroup.unbox(given["process_group"])
        members = tuple(dist.get_process_group_ranks(group))
        options = {key: given[key] for key in ("root_rank", "input_split_sizes") if key in given}
        if "reduce_op" in given:
            options["reduction"] = given["reduce_op"].op()
        if "src" in given:
            options["root_rank"] = given["src"]
        return Exchange(
            op._opname,
            key=None,
            members=members,
            options=options,
            is_fsdp=caller.startswith("torch.distributed.fsdp"),
            function=next((each.__name__ for each in self.functions[-1:] if is_custom(each)), None),
            inputs=inputs,
            location=current_user_line(),
        )


def use_mode(mode: TapeMode | None) -> None:
    """Puts `mode` in place of any other tape's, beneath the modes that the program has entered."""
    if torch.is_inference_mode_enabled():
        return  # On leaving, it restores the dispatch keys, which would no longer fit the stack.
    count = torch._C._len_torch_dispatch_stack()
    stack = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    others = [each for each in reversed(stack) if not isinstance(each, TapeMode)]
    for each in [mode, *others] if mode else others:
        torch._C._push_on_torch_dispatch_stack(each)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that a subclass such as DTensor wraps, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    attributes = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [
        plain for each in attributes if isinstance(each, Tensor) for plain in inner_tensors(each)
    ]


def is_custom(function: type) -> bool:
    """Whether an `autograd.Function` is not one of those with which torch does its own work."""
    return not function.__module__.startswith((*_PARALLEL_CODE, "torch.nn", "torch.utils"))


def _is_input(tensor: Tensor) -> bool:
    """Whether autograd's history of a tensor ends at a leaf that is no parameter."""
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad and not isinstance(base, nn.Parameter)


def _is_strided(*tensors: Tensor) -> bool:
    return all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)


@functools.cache
def _has_no_values(op: Any) -> bool:
    return op._opname in (*_NO_VALUES, "wait_tensor") or torch.Tag.inplace_view in op.tags


@functools.cache
def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _random_state(op: Any, given: Sequence[Tensor]) -> Tensor | None:
    if not _is_random(op):
        return None
    index = given[0].device.index if given[0].is_cuda else None
    generator = torch.default_generator if index is None else torch.cuda.default_generators[index]
    return generator.get_state()


def _caller() -> str:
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
