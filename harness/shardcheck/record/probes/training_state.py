"""The weights and the optimizer's state after each step, to hold saves and loads against."""

import os
import zlib
from array import array
from collections.abc import Mapping
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.checkpoints import Loaded, Progress, TrainingState
from shardcheck.data.fingerprints import Fingerprint
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, patch, patch_everywhere, when_imported
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import comparable
from shardcheck.record.fingerprints import fingerprint, glimpse
from shardcheck.record.probes.probe import Probe


class TrainingStateProbe(Probe):
    """Emits `TrainingState` and `Loaded`, and knows how far the job has come."""

    def set_up(self) -> None:
        self._model = 0
        self._has_backward = self._has_updated = False
        self._has_loaded = True  # The first step may go on from a checkpoint.
        self._optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._weights: dict[str, Fingerprint] = {}
        patch(torch, "load", self._load_file)
        patch(nn.Module, "load_state_dict", self._load_into)
        patch(Optimizer, "load_state_dict", self._load_into)
        when_imported(
            "torch.distributed.checkpoint.filesystem",
            lambda files: patch(files.FileSystemReader, "read_metadata", self._read_checkpoint),
        )
        when_imported("safetensors.torch", patch_everywhere, "load_file", self._load_file)
        self.is_reading_back = False
        """Set while shardcheck itself loads a file."""

    @property
    def progress(self) -> Progress:
        return Progress(self._model, self.step - 1 + self._has_backward)

    @property
    def may_precede_update(self) -> bool:
        return self._has_backward and not self._has_updated

    @property
    def optimizer_keys(self) -> set[object]:
        """Such as "exp_avg"."""
        states = (state for each in list(self._optimizers) for state in list(each.state.values()))
        return {key for state in states if isinstance(state, dict) for key in state}

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = None

    def start_next_model(self) -> None:
        super().start_next_model()
        self._model += 1

    def start(self) -> None:
        self._weights = {}
        self._emit_state("start")

    def before_backward(self) -> None:
        if self._has_loaded and not self._has_backward:
            self._emit_state("restored")
        self._has_backward, self._has_loaded = True, False

    def after_update(self, optimizer: Optimizer) -> None:
        self._has_updated = True
        self._emit_state("update")

    def after_step(self) -> None:
        if not self._has_updated:
            self._emit_state("update")
        elif any(map(self._has_changed, self.inventory.parameters)):
            self._emit_state("close")
        self._has_backward = self._has_updated = False

    def _has_changed(self, name: str) -> bool:
        known = self._weights.get(name)
        now = glimpse(comparable(self.inventory.parameters[name]))
        return known is None or known.digest != zlib.crc32(now)

    def _emit_state(self, point: Literal["start", "update", "close", "restored"]) -> None:
        states: dict[Tensor, Mapping[str, Any]] = {}
        for optimizer in list(self._optimizers):  # The latest one wins.
            for group in optimizer.param_groups:
                states.update((each, optimizer.state.get(each, {})) for each in group["params"])
        weights, trainable, moments = {}, {}, {}
        for name, parameter in self.inventory.parameters.items():
            weight = comparable(parameter)
            # A frozen weight is read in full only if a glimpse shows that it has changed.
            if parameter.handle.requires_grad or self._has_changed(name):
                self._weights[name] = fingerprint(weight, parameter.shape, parameter.region)
            weights[name] = self._weights[name]
            if parameter.handle.requires_grad:
                prefix = name.partition(".")[0]
                trainable[name] = prefix if prefix in self.inventory.prefixes else ""
            if weight.numel() and (state := states.get(parameter.handle)) is not None:
                moments[name] = _glimpses(state)
        self.emit(TrainingState(self.progress, point, weights, trainable, moments))

    def _load_file(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        source = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        self._note_file(source if isinstance(source, str | os.PathLike) else None)
        return original(*args, **kwargs)

    def _read_checkpoint(
        self, original: Function, reader: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        metadata = original(reader, *args, **kwargs)
        self._note_file(reader.path)
        self._note(Loaded("module", current_user_line()))  # It loads in place.
        return metadata

    def _load_into(self, original: Function, target: object, /, *args: Any, **kwargs: Any) -> Any:
        is_optimizer = isinstance(target, Optimizer)
        self._note(Loaded("optimizer" if is_optimizer else "module", current_user_line()))
        return original(target, *args, **kwargs)

    def _note_file(self, path: "str | os.PathLike[str] | None") -> None:
        self._note(Loaded("file", current_user_line(), os.path.realpath(path) if path else ""))

    def _note(self, fact: Loaded) -> None:
        if not self.is_reading_back:
            self._has_loaded |= fact.what != "file"
            self.emit(fact)


def _glimpses(state: object) -> dict[str, bytes]:
    found = {}
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(value, int | float):
            found[str(key)] = array("d", [value]).tobytes()
        elif isinstance(value, Tensor) and type(local := local_part(value)) is Tensor:
            found[str(key)] = glimpse(local) if local.layout is torch.strided else b""
    return found
