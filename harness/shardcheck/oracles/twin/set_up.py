"""Watches how a program adapts its model to the shards, before the first forward pass."""

import contextlib
import math
from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.patching import Function, patch
from shardcheck.record.tensors import has_values
from shardcheck.record.trees import tensors_in

_SAMPLED_ROWS = 256


class SetUp(TorchDispatchMode):
    """Remembers the numbers that modules had, and a sample of every matrix and vector in use."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.first_values: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()
        """For each module, what its integer attributes were before they were overwritten."""
        self._samples: dict[torch.Size, list[Tensor]] = defaultdict(list)
        patch(nn.Module, "__setattr__", self._set_attribute)

    def _set_attribute(self, original: Function, module: nn.Module, name: str, value: Any) -> None:
        if type(earlier := vars(module).get(name)) is int:
            self.first_values.setdefault(module, {}).setdefault(name, earlier)
        original(module, name, value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(args):
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if is_plain and tensor.ndim in (1, 2) and tensor.is_floating_point():
                self._remember(tensor)
        return func(*args, **(kwargs or {}))

    def _remember(self, tensor: Tensor) -> None:
        # FSDP frees the storage of tensors that live on.
        if has_values(tensor):
            self._samples[tensor.shape].append(_sample(tensor))

    def has_seen(self, tensor: Tensor) -> bool:
        """Whether the program had this weight or bias, in this or another precision."""
        sample = _sample(tensor)
        noise = torch.finfo(torch.bfloat16).eps * sample.norm()
        return any((each - sample).norm() <= noise for each in self._samples[tensor.shape])

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Some operators of a forward pass, like FlexAttention, refuse to run under a mode."""
        if _python_dispatch._get_current_dispatch_mode() is self:
            return _python_dispatch._pop_mode_temporarily()
        return contextlib.nullcontext()


def _sample(tensor: Tensor) -> Tensor:
    """The first element of evenly spaced rows."""
    rows = tensor.detach()[:: math.ceil(len(tensor) / _SAMPLED_ROWS)]
    return (rows[:, 0] if rows.ndim > 1 else rows).to("cpu", torch.float32, copy=True)
