"""Compares each tensor-parallel model's first training pass. See [Note: The unsharded twin]."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.data.forward import LoneLayer, TwinSkipped
from shardcheck.errors import reason_of
from shardcheck.oracles.twin.recording import CannotFollow, Recording
from shardcheck.oracles.twin.search import compare_with_twin
from shardcheck.oracles.twin.set_up import SetUp
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.patching import Function, patch
from shardcheck.record.autograd import in_backward
from shardcheck.record.dropout import switch_off_dropout


class TwinWatch:
    """Construct it before the recorder, which then takes the twin for a part of the model."""

    def __init__(self, emit: Callable[[object], None]) -> None:
        self.set_up = SetUp()
        """A dispatch mode, under which the program must run."""
        self.has_compared = False
        self._emit = emit
        self._seen: set[nn.Module] = set()
        self._running = threading.local()
        patch(nn.Module, "_call_impl", self._call)
        switch_off_dropout()  # Whole tensors and shards draw different masks.

    def _call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._running, "model", None) is not None or in_backward():
            return original(module, *args, **kwargs)
        self._running.model = module
        try:
            with self.set_up.paused():
                if not self._is_due(module):
                    return original(module, *args, **kwargs)
                self._seen.add(module)
                recording = Recording(module)
                with recording.watching():
                    output = original(module, *args, **kwargs)
                if any(map(recording.is_parallel, recording.paths)):
                    self._compare(recording)
                return output
        finally:
            self._running.model = None

    def _is_due(self, module: nn.Module) -> bool:
        if module in self._seen or not torch.is_grad_enabled():
            return False
        weights = list(module.parameters())
        is_sharded = any(isinstance(weight, DTensor) for weight in weights)
        # FSDP1 hides DTensors in its flat parameters.
        is_sharded = is_sharded or any(map(is_fsdp_module, module.modules()))
        return is_sharded and not any(weight.is_meta for weight in weights)

    def _compare(self, recording: Recording) -> None:
        self.has_compared = True
        if len(recording.paths) == 1:
            self._emit(LoneLayer())
            return
        try:
            with torch.no_grad():
                if recording.gather():
                    self._emit(compare_with_twin(recording, self.set_up))
        except CannotFollow as reason:
            self._emit(TwinSkipped(str(reason)))
        except Exception as error:
            # A model may hold anything, such as a tensor subclass that cannot be gathered.
            self._emit(TwinSkipped(f"the model could not be copied ({reason_of(error)})"))
