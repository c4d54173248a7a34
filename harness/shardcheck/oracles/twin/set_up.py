"""Watches how a program adapts its model to the shards, before the first forward pass."""

import contextlib
from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.patching import Function, patch
from shardcheck.record.trees import tensors_in


class SetUp(TorchDispatchMode):
    """Remembers the numbers that modules had, and the first column of every matrix in use."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.first_values: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()
        """For each module, what its integer attributes were before they were overwritten."""
        self._columns: dict[torch.Size, list[Tensor]] = defaultdict(list)
        patch(nn.Module, "__setattr__", self._set_attribute)

    def _set_attribute(self, original: Function, module: nn.Module, name: str, value: Any) -> None:
        if type(earlier := vars(module).get(name)) is int:
            self.first_values.setdefault(module, {}).setdefault(name, earlier)
        original(module, name, value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(args):
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if is_plain and tensor.ndim == 2 and tensor.is_floating_point():
                self._remember(tensor)
        return func(*args, **(kwargs or {}))

    def _remember(self, matrix: Tensor) -> None:
        # FSDP frees the storage of tensors that live on.
        if not matrix.is_meta and matrix.numel() and matrix.untyped_storage().size():
            column = matrix.detach()[:, 0].to("cpu", torch.float32, copy=True)
            self._columns[matrix.shape].append(column)

    def has_seen(self, matrix: Tensor) -> bool:
        """Whether the program had this matrix, in this or another precision."""
        column = matrix[:, 0].to("cpu", torch.float32)
        noise = torch.finfo(torch.bfloat16).eps * column.norm()
        return any((each - column).norm() <= noise for each in self._columns[matrix.shape])

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Some operators of a forward pass, like FlexAttention, refuse to run under a mode."""
        if _python_dispatch._get_current_dispatch_mode() is self:
            return _python_dispatch._pop_mode_temporarily()
        return contextlib.nullcontext()
