"""Which samples each rank trains on."""

import contextlib
import math
import os
import zlib
from collections import Counter
from operator import length_hint
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardcheck.data.facts import FirstSamples
from shardcheck.patching import Function, patch
from shardcheck.record.loading.passes import Pass
from shardcheck.record.probes.probe import Probe
from shardcheck.record.trees import tensors_in

_MOST_DATASETS, _MOST_EPOCHS = 3, 3


class SamplesProbe(Probe):
    """Follows each pass of a `DataLoader`, and reports those that are trained on.

    A backward is put down to the passes that gave a batch just before its forward. With
    prefetching, an evaluation's last batch may be one of those, so a new dataset needs two.
    """

    def set_up(self) -> None:
        self._pid = os.getpid()
        self._passes: WeakKeyDictionary[object, Pass] = WeakKeyDictionary()
        self._latest: list[Pass] = []
        self._is_latest_used = self._has_first_samples = False
        self._datasets: list[object] = []
        self._epochs = Counter[int]()
        patch(_BaseDataLoaderIter, "_next_index", self._next_index)
        patch(_BaseDataLoaderIter, "__next__", self._next_batch)

    def start(self) -> None:
        if self.step == 1:  # Each model is judged on its own epochs.
            self._epochs.clear()

    def _pass_of(self, iterator: Any) -> Pass:
        found = self._passes.get(iterator)
        # With persistent workers, one iterator makes all the passes.
        if found is None or found.rest is not iterator._sampler_iter:
            found = self._passes[iterator] = Pass(iterator)
        return found

    def _next_index(self, original: Function, iterator: Any) -> Any:
        indices = original(iterator)
        if os.getpid() == self._pid:
            current = self._pass_of(iterator)
            current.add_indices(indices)
            if not (self._has_first_samples or current.is_stream):
                self._has_first_samples = True
                size, digest = length_hint(current.dataset), zlib.crc32(repr(indices).encode())
                self.emit(FirstSamples(size, digest, current.location))
        return indices

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        if os.getpid() != self._pid:
            return original(iterator)
        batch = original(iterator)
        current = self._pass_of(iterator)
        if self._is_latest_used:
            self._latest, self._is_latest_used = [], False
        if current not in self._latest:
            self._latest.append(current)
        with contextlib.suppress(Exception):  # A batch may be any object.
            current.add_batch(batch)
            current.batch_shapes = current.batch_shapes or _shapes(batch)
        return batch

    def enter(self, module: nn.Module, inputs: object) -> None:
        if not self._latest or module not in self.inventory.paths:
            return
        if not self._is_latest_used and _is_evaluated(module):
            self._latest = []
        self._is_latest_used = True
        for each in self._latest if torch.is_grad_enabled() else ():
            if each.is_split is None:
                each.is_split = _is_a_part(_shapes(inputs), each.batch_shapes)

    def after_backward(self) -> None:
        latest, self._latest = self._latest, []
        for each in latest:
            each.backward_passes += 1
            if each.number is None:
                self._report_start(each)
            if streamed := each.take_streamed():
                self.emit(streamed)

    def _report_start(self, current: Pass) -> None:
        known = [index for index, each in enumerate(self._datasets) if each is current.dataset]
        if not known and (current.backward_passes < 2 or len(self._datasets) == _MOST_DATASETS):
            return
        number = known[0] if known else len(self._datasets)
        if not known:
            self._datasets.append(current.dataset)
        if self._epochs[number] == (1 if current.is_stream else _MOST_EPOCHS):
            current.is_wanted = False
            return
        self._epochs[number] += 1
        current.number = number
        if not current.is_stream:
            self.emit(current.work_out(number))


def _is_evaluated(module: nn.Module) -> bool:
    """Not so a frozen encoder, which prepares the batch for training."""
    is_off = not (module.training or torch.is_grad_enabled())
    return is_off and any(each.requires_grad for each in module.parameters())


def _shapes(tree: object) -> list[tuple[int, ...]]:
    """Those of its tensors, the largest first."""
    shapes = (tuple(each.shape) for each in tensors_in(tree) if not each.is_nested)
    return sorted(shapes, key=math.prod, reverse=True)


def _is_a_part(inputs: list[tuple[int, ...]], batch: list[tuple[int, ...]]) -> bool:
    """Whether the model gets at most half of the batch's samples, or of each sequence."""
    if not (inputs and batch) or inputs[0] in batch:
        return False
    sizes = zip(inputs[0][:2], batch[0], strict=False)
    return any(given < whole and given <= math.ceil(whole / 2) for given, whole in sizes)
