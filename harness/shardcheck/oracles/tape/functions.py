"""Backward code that the program supplies: custom `autograd.Function`s, and gradient hooks.

Such code either stands in for autograd around a collective, and is then under check, or says what
the gradient is meant to be, as a straight-through estimator or a gradient reversal does. The first
kind communicates. For the second kind of `Function`, the tape records the backward.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction

from shardcheck.oracles.tape.flow import is_custom
from shardcheck.oracles.tape.graph import Backward, Custom, Leaf, Value
from shardcheck.oracles.tape.memory import storage_id
from shardcheck.oracles.tape.mode import TapeMode
from shardcheck.oracles.tape.recording import Recording
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, caller, override, patch, patched
from shardcheck.patching.user_code import module_of
from shardcheck.record.modes import put_lowest
from shardcheck.record.operators import is_wrapper, tensors_of

_ATTRIBUTE = "_shardcheck_call"


class Taping(Protocol):
    @property
    def mode(self) -> TapeMode | None:
        """None outside the taped steps."""

    @property
    def collectives(self) -> int:
        """How many this rank has called."""


class _Call(NamedTuple):
    """A taped forward, kept on its `ctx` for the backward."""

    node: Custom
    arguments: list[int]
    results: list[int]
    """The positions of those that require a gradient."""


def watch_custom_gradients(taping: Taping) -> None:
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original: Any = super(_SingleLevelFunction, cls).apply
        mode = taping.mode
        if mode is None or mode.recording.lost or not mode.is_installed:
            return original(*args, **kwargs)
        with mode.flow.given(tensors_of(args)):
            return _forward(mode, cls, args, functools.partial(original, *args, **kwargs))

    # `Function.apply` calls this, also where a program has bound `Foo.apply` to a name earlier.
    override(_SingleLevelFunction, "apply", classmethod(apply))

    @patched(BackwardCFunction, "apply")
    def backward(original: Function, context: Any, /, *gradients: Any) -> Any:
        # With `create_graph`, this backward is a part of the forward pass, and is taped as such.
        call = None if torch.is_grad_enabled() else vars(context).pop(_ATTRIBUTE, None)
        if call is None or taping.mode is None:
            return original(context, *gradients)
        return _backward(taping.mode, call, gradients, functools.partial(original, context))

    _count_no_grad_blocks(taping)
    _watch_hooks(taping)


def _forward(mode: TapeMode, cls: type, args: Sequence[Any], run: Callable[[], Any]) -> Any:
    if cls is BackwardHookFunction:
        mode.recording.note_caveat("a module has a backward hook")
    arguments = _requiring_gradients(args)
    is_taped = is_custom(cls) and torch.is_grad_enabled() and _are_plain(args)
    inputs: list[Value] = []
    with mode.recording.bookkeeping():
        inputs += (mode.recording.read(args[at]) for at in arguments if is_taped)
    exchanges = mode.exchanges
    mode.flow.functions.append(cls)
    try:
        result = run()
    finally:
        mode.flow.functions.pop()
    returned = result if isinstance(result, tuple) else (result,)
    results = _requiring_gradients(returned)
    if not (inputs and results and _are_plain(returned) and mode.exchanges == exchanges):
        return result
    with mode.recording.bookkeeping():
        outputs = [returned[at] for at in results]
        node = Custom(inputs=[*inputs, *map(mode.recording.read, outputs)])
        given = {storage_id(args[at]): args[at] for at in arguments}
        for output in outputs:
            # As from `x.view_as(x)`. The other uses of `x` do not go through this backward.
            if given.get(storage_id(output), output) is not output:
                mode.recording.separate(output)
        mode.recording.add(node, outputs)
        if isinstance(context := outputs[0].grad_fn, BackwardCFunction):
            vars(context)[_ATTRIBUTE] = _Call(node, arguments, results)
    return result


def _backward(outer: TapeMode, call: _Call, gradients: Sequence[Any], run: Function) -> Any:
    recording = Recording(outer.recording.limit - outer.recording.nbytes)
    mode = TapeMode(recording, call_key=lambda: None, is_backward=True)
    # A gradient may be expanded from one number, or be the same tensor as another.
    gradients = [None if each is None else each.clone() for each in gradients]
    given: list[Leaf | None] = []
    with mode.recording.bookkeeping():
        for at in call.results:
            given.append(None if gradients[at] is None else recording.leaf(gradients[at]))
    put_lowest(TapeMode, mode)
    try:
        result = run(*gradients)
    finally:
        put_lowest(TapeMode, None)
    returned = dict(enumerate(result if isinstance(result, tuple) else (result,)))
    with mode.recording.bookkeeping():
        wanted = [returned.get(at) for at in call.arguments]
        values = [None if each is None else recording.read(each) for each in wanted]
        if not (mode.exchanges or mode.recording.lost):
            call.node.backward = Backward(recording.nodes, given, values)
            outer.recording.nbytes += recording.nbytes
    if mode.recording.lost:
        outer.recording.note_caveat(
            f"a custom backward could not be taped, as {mode.recording.lost}"
        )
    return result


def _requiring_gradients(values: Sequence[Any]) -> list[int]:
    return [at for at, each in enumerate(values) if isinstance(each, Tensor) and each.requires_grad]


def _are_plain(values: Sequence[Any]) -> bool:
    return not any(map(is_wrapper, tensors_of(values)))


def _count_no_grad_blocks(taping: Taping) -> None:
    """A reentrant checkpoint runs under `no_grad` already, so another one changes no flag."""

    def counting(change: int) -> Function:
        def wrapper(original: Function, /, *args: Any) -> Any:
            if (mode := taping.mode) and mode.flow.is_in_checkpoint and mode.is_installed:
                is_torchs = module_of(caller(sys._getframe())) == "torch.utils.checkpoint"
                mode.flow.no_grad_depth += 0 if is_torchs else change
            return original(*args)

        return wrapper

    patch(torch.no_grad, "__enter__", counting(1))
    patch(torch.no_grad, "__exit__", counting(-1))


def _watch_hooks(taping: Taping) -> None:
    """A hook that changes a gradient without communicating may well do so on purpose."""

    def watched(hook: Function, gradient_of: Callable[[Tensor], Tensor | None]) -> Function:
        @functools.wraps(hook)
        def call(tensor: Tensor) -> Any:
            if taping.mode is None or (before := gradient_of(tensor)) is None:
                return hook(tensor)
            before, collectives = local_part(before).to_dense().clone(), taping.collectives
            result = hook(tensor)
            after = gradient_of(tensor) if result is None else result
            is_local = taping.mode and taping.collectives == collectives
            if is_local and after is not None and not before.equal(local_part(after).to_dense()):
                name = getattr(hook, "__name__", type(hook).__name__)
                taping.mode.recording.note_caveat(f"the hook `{name}` changes a gradient")
            return result

        return call

    def registering(gradient_of: Callable[[Tensor], Tensor | None]) -> Function:
        def wrapper(original: Function, tensor: Tensor, hook: Function) -> Any:
            is_foreign = not module_of(caller(sys._getframe())).startswith(
                ("torch.", "shardcheck.")
            )
            return original(tensor, watched(hook, gradient_of) if is_foreign else hook)

        return wrapper

    patch(Tensor, "register_hook", registering(lambda gradient: gradient))
    patch(Tensor, "register_post_accumulate_grad_hook", registering(lambda weight: weight.grad))
