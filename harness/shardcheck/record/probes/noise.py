"""Follows the random numbers that the user's code draws, to see which go into a loss.

A drawn tensor carries a mark, which passes to whatever is computed from it, until it enters the
autograd graph. The mark's digest takes in each slice and each constant on the way: ranks that draw
one global batch and each take a part of it, or add their rank to it, end with different digests.
A mask or an order carries no mark.
"""

import contextlib
import os
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.data.samples import CallSite, DrawnBeforeLoading, Noise
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import (
    current_user_line,
    is_called_from,
    module_of,
    runs_users_code,
)
from shardcheck.record.arrays import Array, as_array, digest
from shardcheck.record.autograd import in_backward
from shardcheck.record.probes.probe import Probe
from shardcheck.record.random_calls import patch_value_draws
from shardcheck.record.trees import tensors_in

_LAST_STEP = 5
_MOST_DRAWS_OF_A_CALL, _MOST_DRAWS_BEFORE_LOADING = 16, 1000
# Names of torch functions.
_ORDERS = frozenset({"argmax", "argmin", "argsort", "multinomial", "sort", "topk"})
_LOOK_UPS = frozenset({"gather", "getitem", "index_select", "take", "take_along_dim"})
_SHAPED_BY_OTHERS = frozenset({"expand_as", "reshape_as", "to", "type_as", "view_as"})

Marks = dict[CallSite, Noise]


class NoiseProbe(Probe):
    """Follows the draws of a few steps after the first, which no set-up can be among."""

    def set_up(self) -> None:
        self._pid, self._loop = os.getpid(), 0
        self._mode = _MarkingMode(self.emit_once)
        self._counts = Counter[CallSite]()
        self._early: list[int] = []
        self._modules: list[nn.Module] = []
        patch_value_draws(self._draw)
        patch(_BaseDataLoaderIter, "__init__", self._start_loading)

    def after_backward(self) -> None:
        self._loop = threading.get_ident()
        self._mode.arrays.clear()

    def before_forward(self) -> None:
        if self.step > _LAST_STEP:
            self._mode.switch(on=False)

    def enter(self, module: nn.Module, inputs: object) -> None:
        self._modules.append(module)

    def leave(self, module: nn.Module, output: object) -> None:
        del self._modules[-1:]

    def _start_loading(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        if not self._loop:
            self.emit_once(DrawnBeforeLoading(hash(tuple(self._early))))
        original(*args, **kwargs)

    def _draw(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        drawn = original(*args, **kwargs)
        if torch.compiler.is_compiling() or not self._is_watching():
            return drawn
        frame = caller(sys._getframe())
        while module_of(frame).startswith("torch.distributions") and frame.f_back:
            frame = frame.f_back
        if runs_users_code(frame) and os.getpid() == self._pid:
            with self.own_code():
                if self._loop:
                    self._follow(drawn, CallSite(current_user_line(), frame.f_lasti))
                else:
                    self._early.append(_digest_of(drawn))
        return drawn

    def _is_watching(self) -> bool:
        if not self._loop:
            return len(self._early) < _MOST_DRAWS_BEFORE_LOADING
        return self.step <= _LAST_STEP and threading.get_ident() == self._loop

    def _follow(self, drawn: Any, call: CallSite) -> None:
        values = as_array(drawn) if _is_plain(drawn) else drawn
        # One number is a coin for the whole batch, and a loader's draws are augmentation.
        if not isinstance(values, np.ndarray) or values.size < 2 or _is_mask(values):
            return
        if in_backward() or is_called_from("torch.utils.data") or self._is_for_a_weight(values):
            return
        self._counts[call] += 1
        if self._counts[call] <= _MOST_DRAWS_OF_A_CALL:
            if isinstance(drawn, Tensor):
                self._mode.marks[drawn] = {call: Noise(call, values.size, digest(values))}
            else:
                self._mode.arrays.append((call, values.copy()))
            self._mode.switch(on=True)

    def _is_for_a_weight(self, values: Array) -> bool:
        """Noise on a layer's weights is not drawn for each sample."""
        weights = (each for module in self._modules[-1:] for each in module.parameters(False))
        return any(each.shape == values.shape for each in weights)


class _MarkingMode(TorchFunctionMode):
    def __init__(self, emit: Callable[[Noise], None]) -> None:
        super().__init__()
        self.marks = WeakIdKeyDictionary()
        self.arrays: list[tuple[CallSite, Array]] = []
        """What NumPy has drawn. The tensors that are made of it are known by their values."""
        self._emit = emit

    def switch(self, on: bool) -> None:
        """The mode lies at the bottom of the stack, where no `with` of the program can pop it."""
        modes = _get_current_function_mode_stack()
        if (self in modes) != on:
            for _ in modes:
                _pop_mode()
            others = [mode for mode in modes if mode is not self]
            # `set_default_device` needs its own mode to be the lowest.
            lowest = int(bool(others) and others[0] is _default_device_mode())
            for mode in [*others[:lowest], self, *others[lowest:]] if on else others:
                _push_mode(mode)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.marks or self.arrays:
            name = getattr(func, "__name__", "").strip("_")
            if not (name in _ORDERS or name.endswith("_like") or name.startswith("new_")):
                operands = args[:1] if name in _SHAPED_BY_OTHERS else (*args, kwargs)
                with contextlib.suppress(Exception):  # An odd tensor merely loses its mark.
                    self._pass_on(name, operands, args[0] if name == "setitem" else result)
        return result

    def _pass_on(self, name: str, operands: tuple[Any, ...], result: object) -> None:
        results = list(tensors_in(result))
        marks = _merged(map(self._marks_of, tensors_in(operands))) if results else {}
        for position, tensor in enumerate(results if marks else ()):
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(lambda _: self._emit_all(marks))
            elif not _is_plain(tensor) or _is_mask(as_array(tensor)):
                self.marks.pop(tensor, None)
            else:
                how = (position, *_constants(operands))
                if name in _LOOK_UPS and self.marks.get(operands[0]):
                    how += tuple(map(_digest_of, tensors_in(operands[1:])))
                elif name in _LOOK_UPS:  # Equal offsets into different data give different data.
                    how += (_digest_of(tensor),)
                self.marks[tensor] = {at: _changed(each, how) for at, each in marks.items()}

    def _emit_all(self, marks: Marks) -> None:
        for noise in marks.values():
            self._emit(noise)

    def _marks_of(self, tensor: Tensor) -> Marks:
        if self.arrays and tensor not in self.marks and _is_plain(tensor) and not tensor.grad_fn:
            for call, values in self.arrays:
                if tensor.numel() == values.size and _is_scaled(as_array(tensor), values):
                    noise = Noise(call, values.size, digest(as_array(tensor)))
                    self.marks[tensor] = {call: noise}
        found: Marks = self.marks.get(tensor, {})
        return found


def _default_device_mode() -> object:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def _merged(all_marks: Iterable[Marks]) -> Marks:
    merged: Marks = {}
    for marks in all_marks:
        for at, noise in marks.items():
            merged[at] = _changed(merged[at], (noise.digest,)) if at in merged else noise
    return merged


def _changed(noise: Noise, how: tuple[float, ...]) -> Noise:
    return Noise(noise.call, noise.numel, zlib.crc32(repr(how).encode(), noise.digest))


def _constants(tree: object) -> Iterator[float]:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, int | float | np.number):
        yield float(np.real(tree))
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _constants(branch)


def _is_plain(tensor: object) -> bool:
    if type(tensor) is not Tensor or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not is_odd and tensor.layout == torch.strided


def _is_mask(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_scaled(values: Array, drawn: Array) -> bool:
    """Whether the values are the drawn ones, times one constant and plus another."""
    with np.errstate(all="ignore"):
        return values.size > 2 and abs(np.corrcoef(values.ravel(), drawn.ravel())[0, 1]) > 0.9999


def _digest_of(drawn: Any) -> int:
    if _is_plain(drawn):
        drawn = as_array(drawn)
    if isinstance(drawn, np.ndarray):
        return digest(drawn.ravel()[:: drawn.size // 1024 + 1].copy())
    is_printable = isinstance(drawn, int | float | str | list | np.number)
    return zlib.crc32(repr(drawn).encode()) if is_printable else 0
