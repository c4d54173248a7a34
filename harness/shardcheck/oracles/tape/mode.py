"""The dispatch mode that turns each operator and collective into a node of the tape."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.oracles.tape.edits import GradientEdits
from shardcheck.oracles.tape.exchange import COLLECTIVES, SUMS
from shardcheck.oracles.tape.flow import Flow, is_custom, parallel_caller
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
from shardcheck.oracles.tape.recording import Recording
from shardcheck.oracles.tape.reductions import reduction_of
from shardcheck.patching.user_code import current_user_line, user_lines
from shardcheck.record.operators import (
    Args,
    Kwargs,
    by_name,
    generator_of,
    inner_tensors,
    is_differentiable,
    is_strided,
    is_wrapper,
    mutable_arguments,
    out_arguments,
    tensors_of,
    written_by,
)


class TapeMode(TorchDispatchMode):
    """Runs every operator unchanged. Once the recording is `lost`, it does nothing else."""

    supports_higher_order_operators = True

    def __init__(
        self, recording: Recording, call_key: Callable[[], Hashable], is_backward: bool = False
    ) -> None:
        """`call_key` names the collective that has been called last."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording, self.flow = recording, Flow(recording, is_backward)
        self.edits: GradientEdits | None = None
        self.exchanges = 0
        """How many collectives have been given a tensor that is on the tape."""
        self.is_over = False
        self._call_key = call_key
        self._is_handing_over = False
        self._reduction: str | None = None  # Of the functional collective that is running.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while it tapes, and the wrapper would import dynamo.

    @property
    def is_installed(self) -> bool:
        """On this thread."""
        stack = range(torch._C._len_torch_dispatch_stack())
        return any(torch._C._get_dispatch_stack_at(index) is self for index in stack)

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_handing_over:
            self._is_handing_over = False
            return NotImplemented
        if self.is_over or self.recording.lost or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        given = tensors_of((*args, *kwargs.values()) if kwargs else args)
        if not given or any(tensor.is_meta or type(tensor) is FakeTensor for tensor in given):
            return op(*args, **kwargs)
        if any(map(is_wrapper, given)):
            if op is torch.ops.aten.detach.default:
                return self._detached(given[0])
            with self._opened(given):  # A DTensor's operator is local operators and collectives.
                self._is_handing_over = True
                return op(*args, **kwargs)
        if _takes_no_values(op):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return self._collective(op, args, kwargs)
        if op.namespace != "aten":
            return self._custom(op, args, kwargs, given)
        if mutable_arguments(op):
            return self._in_place(op, args, kwargs, given)
        return self._functional(op, args, kwargs, given)

    def _detached(self, wrapper: Tensor) -> Tensor:
        """Not opened, since torch 2.8 would show the mode a detach of the result, without end."""
        result: Tensor = torch.ops.aten.detach.default(wrapper)
        for base, view in zip(inner_tensors(wrapper), inner_tensors(result), strict=True):
            self.flow.viewed(base, [view], is_detach=False)
        return result

    def _custom(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        """Functional collectives, FSDP's copies, and operators that the replay would not have."""
        backend = DispatchKey.CUDA if any(tensor.is_cuda for tensor in given) else DispatchKey.CPU
        for key in (backend, DispatchKey.CompositeExplicitAutograd):
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                with self._opened(given):
                    self._reduction = by_name(op, args, kwargs).get("reduce_op")
                    return op._op_dk(key, *args, **kwargs)
        return op(*args, **kwargs)

    @contextlib.contextmanager
    def _opened(self, given: Sequence[Tensor]) -> Iterator[None]:
        """Tapes what an operator does inside, in place of that operator."""
        with self.flow.given(given):
            self.flow.depth += 1
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                yield
            finally:
                torch._C._pop_torch_dispatch_stack(None)
                self.flow.depth -= 1
                self._is_handing_over, self._reduction = False, None

    def _functional(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        random_state = _random_state(op, given)
        result = op(*args, **kwargs)
        if not (outputs := tensors_of(result)):
            return result
        # `contiguous` and `reshape` claim to be views even when they copy, so look.
        if is_strided(given[0], outputs[0]) and storage_id(outputs[0]) == storage_id(given[0]):
            self.flow.viewed(given[0], outputs, is_detach=op is torch.ops.aten.detach.default)
            return result
        with self.recording.bookkeeping():
            if self.edits:
                self.edits.operator(op, args, kwargs, outputs)
            if not any(map(is_differentiable, outputs)):
                return result
            flows = list(map(self.flow.goes_through, given))
            if op._opname in ("clone", "_to_copy") and torch.is_grad_enabled():
                # As in `send(x.detach().clone())`. Any other reader still finds it detached.
                flows = list(map(self.flow.is_on_tape, given))
            if any(flows):
                node = self._operator(op, args, kwargs, given, flows)
                node.random_state = random_state
                self._add(node, given, outputs)
        return result

    def _in_place(self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
        recording, flow, targets = self.recording, self.flow, written_by(op, args, kwargs)
        # For each target that is overwritten behind autograd's back, what it was before.
        hidden: dict[Tensor, Value] = {}
        copied: list[Value | None] = []
        node = None
        with recording.bookkeeping():
            if self.edits:
                self.edits.before_writing(op, targets)
            for target in filter(is_strided, targets):
                if recording.sources(target) and not flow.goes_through(target):
                    hidden[target] = recording.read(target)
            if op._opname in ("copy_", "_foreach_copy_"):
                copied = [
                    flow.read(t) if flow.goes_through(t) else None for t in tensors_of(args[1])
                ]
            elif any(flows := list(map(flow.goes_through, given))):
                node = self._operator(op, args, kwargs, given, flows)
                node.random_state = _random_state(op, given)
        result = op(*args, **kwargs)
        if recording.lost:
            return result
        with recording.bookkeeping():
            if self.edits:
                self.edits.operator(op, args, kwargs, targets)
            if node:
                self._add(node, given, tensors_of(result) or targets)
                return result
            for index, target in enumerate(targets):
                if copied and (source := copied[index]) is not None:
                    self._add(Copy(inputs=[source]), given, [target])
                elif target in hidden:
                    inputs = [hidden[target], recording.constant(target)]
                    recording.add(Overwrite(inputs=inputs), [target])
                elif is_strided(target):
                    recording.erase(target)
        return result

    def _operator(
        self, op: Any, args: Args, kwargs: Kwargs, given: Sequence[Tensor], flows: Sequence[bool]
    ) -> Operator:
        flowing = {id(tensor) for tensor, does in zip(given, flows, strict=True) if does}
        inputs: list[Value] = []

        def encode(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [encode(item) for item in value]
            if isinstance(value, Tensor):
                read = self.flow.read if id(value) in flowing else self.recording.constant
                inputs.append(read(value))
                return Input(len(inputs) - 1)
            return value.clone_state() if isinstance(value, torch._C.Generator) else value

        # Autograd refuses `out=`, so the replay leaves it out.
        outs = out_arguments(op)
        kept = {name: encode(value) for name, value in kwargs.items() if name not in outs}
        name = op._opname, "" if outs else op._overloadname
        return Operator(name, encode(args), kept, inputs=inputs)

    def _add(self, node: Operator | Copy, given: Sequence[Tensor], outputs: list[Tensor]) -> None:
        if not is_strided(*outputs):
            raise CannotFollow(f"a tensor has the layout {outputs[0].layout}")
        if isinstance(node, Operator) and outputs[0].numel() == 1:
            node.callers = user_lines()
        is_dropped = any(isinstance(each, View) and each.is_dropped for each in node.inputs)
        is_unseen = is_dropped and not any(tensor.requires_grad for tensor in given)
        self.recording.add(node, outputs, is_unseen)

    def _collective(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if (roles := COLLECTIVES.get(op._opname)) is None:
            return op(*args, **kwargs)
        sent = tensors_of(args[roles.reads]) if roles.reads is not None else []
        received = tensors_of(args[roles.writes]) if roles.writes is not None else []
        node, is_unseen = None, self.flow.is_programs_own
        with self.recording.bookkeeping():
            # A detached tensor that is summed is a statistic. One that is gathered may be a slip.
            if is_unseen and op._opname in SUMS:
                is_unseen = any(map(self.flow.goes_through, sent))
            if (inputs := self._sent(sent, received)) is not None:
                node = self._exchange(op, by_name(op, args, kwargs), inputs)
        result = op(*args, **kwargs)
        with self.recording.bookkeeping():
            if node:
                node.key = self._call_key()
                self.exchanges += any(isinstance(each, View) for each in node.inputs)
                self.recording.add(node, received, is_unseen)
                return result
            for tensor in filter(is_strided, received):
                self.recording.erase(tensor)
        return result

    def _sent(self, sent: list[Tensor], received: list[Tensor]) -> list[Value] | None:
        """The inputs of a collective, or None if it has no part in any rank's loss."""
        if not is_strided(*sent, *received):
            return None
        flows = list(map(self.flow.is_on_tape, sent))
        if self.edits and not any(flows) and self.edits.collective(sent, received):
            return None
        if not (any(flows) or any(map(is_differentiable, (*sent, *received)))):
            return None
        read, constant = self.recording.read, self.recording.constant
        return [read(t) if does else constant(t) for t, does in zip(sent, flows, strict=True)]

    def _exchange(self, op: Any, given: Kwargs, inputs: list[Value]) -> Exchange:
        group = dist.ProcessGroup.unbox(given["process_group"])
        options = {key: given[key] for key in ("root_rank", "input_split_sizes") if key in given}
        if "reduce_op" in given:
            options["reduction"] = reduction_of(given["reduce_op"], self._reduction)
        if "src" in given:
            options["root_rank"] = given["src"]
        functions = filter(is_custom, self.flow.functions[-1:])
        return Exchange(
            op._opname,
            key=None,
            members=tuple(dist.get_process_group_ranks(group)),
            options=options,
            is_fsdp=parallel_caller().startswith("torch.distributed.fsdp"),
            function=next((each.__name__ for each in functions), None),
            location=current_user_line(),
            inputs=inputs,
        )


@functools.cache
def _takes_no_values(op: Any) -> bool:
    """Whether it only reads a shape, as `zeros_like` and `new_empty` do, changes one, or waits."""
    name: str = op._opname
    is_factory = name.endswith("_like") or name.startswith("new_")
    return is_factory or name == "wait_tensor" or torch.Tag.inplace_view in op.tags


@functools.cache
def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _random_state(op: Any, given: Sequence[Tensor]) -> Tensor | None:
    return generator_of(given[0]).get_state() if _is_random(op) else None
