"""Follows what FSDP rounds to 16 bits, to see whether the rounding matters.

Most inputs and buffers lose nothing of note. An angle or an index does: its error is absolute,
and grows with the position. So during one forward each rounded tensor gets an fp32 shadow, which
follows it through arithmetic until it meets a weight, a sine or a conversion to integers.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.data.facts import LossyCast
from shardcheck.parallel.fsdp import casts_to_half, is_fsdp_module
from shardcheck.parallel.parameters import Slot, buffers_of, dtype_name
from shardcheck.patching import caller
from shardcheck.patching.user_code import current_user_line, module_of
from shardcheck.record.probes.probe import Probe
from shardcheck.record.trees import map_tensors, tensors_in

_HALF = (torch.bfloat16, torch.float16)
# Names of torch functions: conversions, periodic functions, and those that carry a shadow along.
_CASTS = frozenset({"to", "float", "double", "type", "type_as", "long", "int"})
_ANGLES = frozenset({"sin", "cos", "polar", "remainder", "mod", "fmod"})
_FOLLOWED = frozenset(
    """add sub rsub mul rmul radd div truediv neg matmul mm bmm outer einsum round floor cat concat
    stack getitem view reshape flatten expand squeeze unsqueeze transpose permute repeat
    repeat_interleave contiguous clone detach""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class _Shadow:
    """The values that a tensor would have if FSDP had not rounded it to `dtype`."""

    values: Tensor
    source: str
    """The FQN of the rounded buffer, or of the unit whose input was rounded."""
    is_buffer: bool
    dtype: torch.dtype


class CastProbe(Probe):
    """Runs `_ShadowMode` over each forward, up to and including the first one with gradients."""

    def set_up(self) -> None:
        self._buffers: dict[Slot, Tensor] = {}
        self._is_due = False
        self._mode: _ShadowMode | None = None
        self._entered = ExitStack()

    def after_fsdp(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            self._keep_buffers(module.modules())

    def _keep_buffers(self, modules: Iterable[nn.Module]) -> None:
        # FSDP1 casts a buffer by replacing its `.data`, so a detached alias keeps the fp32 values.
        for slot, buffer in buffers_of(modules):
            if buffer.dtype == torch.float32 and not buffer.is_meta:
                self._buffers[slot] = buffer.detach()

    def start(self) -> None:
        self._keep_buffers(self.inventory.paths)
        self._is_due = any(map(casts_to_half, self.inventory.paths))

    def before_forward(self) -> None:
        if self._is_due:
            self._is_due = not torch.is_grad_enabled()
            self._mode = _ShadowMode(self.emit_once)
            for slot, values in self._buffers.items():
                if (buffer := getattr(*slot, None)) is not None and buffer.shape == values.shape:
                    self._mode.buffers[buffer] = values, self.inventory.name_of(slot)
            self._entered.enter_context(self._mode)

    def enter(self, module: nn.Module, inputs: object) -> None:
        if self._mode and is_fsdp_module(module):
            self._mode.unit = self.inventory.paths.get(module, "")

    def after_forward(self) -> None:
        self._entered.close()
        self._mode = None


class _ShadowMode(TorchFunctionMode):
    def __init__(self, emit: Callable[[LossyCast], None]) -> None:
        super().__init__()
        self.buffers = WeakIdKeyDictionary()
        """For each buffer, its fp32 values and its FQN."""
        self.unit = ""
        """The FQN of the unit that was entered last."""
        self._shadows = WeakIdKeyDictionary()
        self._emit = emit

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.requires_grad:
            name = getattr(func, "__name__", "").strip("_")
            if name in _CASTS and args and isinstance(args[0], Tensor):
                self._cast(args[0], result, caller(sys._getframe(1)))
            elif name in _ANGLES or (name == "exp" and result.is_complex()):
                angle = list(tensors_in((args, kwargs)))[-1 if name == "polar" else 0]
                if shadow := self._shadow_of(angle):
                    self._report(shadow, "angle", angle, shadow.values)
            elif name in _FOLLOWED:
                self._follow(func, (args, kwargs or {}), result)
        return result

    def _shadow_of(self, tensor: Tensor) -> _Shadow | None:
        if tensor.dtype in _HALF and tensor in self.buffers:
            values, name = self.buffers[tensor]
            return _Shadow(values, name, is_buffer=True, dtype=tensor.dtype)
        shadow: _Shadow | None = self._shadows.get(tensor)
        return shadow

    def _cast(self, source: Tensor, result: Tensor, called_by: FrameType) -> None:
        if shadow := self._shadow_of(source):
            if result.is_floating_point():
                self._shadows[result] = shadow
            else:
                self._report(shadow, "index", result, shadow.values.to(result.dtype))
            return
        is_rounded = source.dtype == torch.float32 and result.dtype in _HALF
        is_by_fsdp = module_of(called_by).startswith("torch.distributed")
        if is_rounded and is_by_fsdp and source not in self.buffers:
            shadow = self._shadows[result] = _Shadow(source, self.unit, False, result.dtype)
            # Whole numbers, such as positions, are reported whatever they are used for.
            if torch.equal(source, source.round()):
                self._report(shadow, None, result, source)

    def _follow(self, func: Any, arguments: Any, result: Tensor) -> None:
        """Repeats an operation on the operands' shadows, which gives the shadow of its result."""
        operands = list(tensors_in(arguments))
        shadows = [shadow for shadow in map(self._shadow_of, operands) if shadow]
        if not shadows or any(isinstance(operand, nn.Parameter) for operand in operands):
            return

        def precise(tensor: Tensor) -> Tensor:
            known = self._shadow_of(tensor)
            values = known.values.to(tensor.device) if known else tensor
            return values.float() if values.is_floating_point() else values

        args, kwargs = map_tensors(precise, arguments)
        with torch.autocast(result.device.type, enabled=False):
            self._shadows[result] = replace(shadows[0], values=func(*args, **kwargs))

    def _report(self, shadow: _Shadow, use: str | None, rounded: Tensor, exact: Tensor) -> None:
        if rounded.numel() and (error := float((rounded - exact.to(rounded.device)).abs().max())):
            dtype, location = str(dtype_name(shadow.dtype)), current_user_line()
            self._emit(LossyCast(shadow.source, shadow.is_buffer, dtype, use, error, location))
