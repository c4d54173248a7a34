"""What became of the model's tensors between its construction and its first forward."""

import math
import traceback
import weakref
from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.data.facts import MixedUnit, RanksOwnBuffers, ShardedLate, Unfilled, Untied
from shardcheck.data.finding import Location
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.parallel.parameters import (
    LocalParameter,
    Slot,
    buffers_of,
    dtype_name,
    local_part,
    slots_under,
    tensor_in,
)
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import as_array, is_packed
from shardcheck.record.probes.probe import Probe

_FEWEST_PACKED = 8
# The functions in which FSDP1 validates a unit, each with its variable for the unit's parameters.
_VALIDATED = {"_validate_tensors_to_flatten": "tensors", "_validate_frozen_params": "param_to_fqn"}


class UnfilledProbe(Probe):
    """Finds tensors that still hold uninitialised memory at the first forward.

    Ranks run in deterministic mode, where torch fills empty memory with NaN, the largest integer or
    True.
    """

    def set_up(self) -> None:
        # Each buffer that `to_empty` made, with its version counter at that time.
        self._emptied: dict[Slot, tuple[weakref.ref[Tensor], int]] = {}
        self._location: Location | None = None

    def after_to_empty(self, module: nn.Module) -> None:
        self._location = current_user_line() or self._location
        for slot, buffer in buffers_of(module.modules()):
            self._emptied[slot] = weakref.ref(buffer), buffer._version

    def start(self) -> None:
        names = [name for name, each in self.inventory.parameters.items() if _is_empty(each)]
        for slot in self._emptied:
            if slot[0] in self.inventory.paths and self._is_unfilled(slot):
                names.append(self.inventory.name_of(slot))
        if names:
            self.emit_once(Unfilled(tuple(names), self._location))
        elif empty := [n for n, buffer in self.inventory.buffers().items() if _has_filler(buffer)]:
            self.emit_once(Unfilled(tuple(empty), None, may_be_scratch=True))

    def _is_unfilled(self, slot: Slot) -> bool:
        buffer: Tensor | None = getattr(*slot, None)
        if buffer is None or not buffer.numel():
            return False
        if buffer.dtype != torch.bool:
            return _has_filler(local_part(buffer))
        # A correct mask may be all True as well, so also ask whether anything wrote to it.
        emptied, version = self._emptied[slot]
        return buffer._version == version and bool(buffer.all()) and emptied() is buffer


def _is_empty(parameter: LocalParameter) -> bool:
    weight = parameter.weight()
    if is_packed(parameter) and weight.is_floating_point():
        # Packed bytes may read as NaN here and there, but not throughout.
        return weight.numel() >= _FEWEST_PACKED and bool(weight.isnan().all())
    return _has_filler(weight)


def _has_filler(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.isnan(abs(tensor.sum().item())) and bool(tensor.isnan().any())
    return tensor.itemsize > 1 and bool((tensor == torch.iinfo(tensor.dtype).max).any())


class BufferProbe(Probe):
    """Tells the buffers that may differ by rank from those that are the model's state.

    A checkpoint keeps one copy of a persistent buffer, so that is state, unless it holds indices
    or a mask.
    """

    def start(self) -> None:
        buffers, names = self.inventory.buffers(), set()
        for (module, attribute), _ in buffers_of(self.inventory.paths):
            name = self.inventory.name_of((module, attribute))
            is_saved = attribute not in module._non_persistent_buffers_set
            if name in buffers and (not is_saved or _are_whole_numbers(buffers[name])):
                names.add(name)
        if names:
            self.emit_once(RanksOwnBuffers(frozenset(names)))


def _are_whole_numbers(tensor: Tensor) -> bool:
    values = as_array(tensor)
    return values.dtype.kind in "biu" or np.array_equal(values, values.round())


class TieProbe(Probe):
    """Finds tied weights that have come apart.

    The probe remembers which tensor each slot held before FSDP or `to_empty` first replaced it.
    """

    def set_up(self) -> None:
        # A token stands for each tensor, so that remembering a tensor keeps no memory alive.
        self._tokens = WeakIdKeyDictionary()
        self._origins: dict[Slot, object] = {}
        self._emptied: dict[Slot, Location | None] = {}

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            self._remember(module)

    def before_to_empty(self, module: nn.Module) -> None:
        self._remember(module)
        # A DTensor is swapped in place. That keeps its ties, and fails if it has a weak reference.
        for tensor in [each for each in self._tokens if isinstance(each, DTensor)]:
            del self._tokens[tensor]
        if any(tensor_in(slot).is_meta for slot in slots_under(module)):
            self._emptied.update(dict.fromkeys(slots_under(module), current_user_line()))

    def _remember(self, module: nn.Module) -> None:
        for slot in slots_under(module):
            if slot not in self._origins:
                self._origins[slot] = self._tokens.setdefault(tensor_in(slot), object())

    def start(self) -> None:
        families: dict[object, dict[Slot, str]] = {}
        for name, parameter in self.inventory.parameters.items():
            # FSDP keeps a tie inside one unit by itself, whatever the slots hold meanwhile.
            for slot in parameter.slots:
                origin = self._origins.get(slot) or self._tokens.setdefault(
                    parameter.handle, object()
                )
                families.setdefault(origin, {})[slot] = name
        for family in families.values():
            if len(set(family.values())) > 1:
                emptied = [self._emptied[slot] for slot in family if slot in self._emptied]
                names = tuple(map(self.inventory.name_of, family))
                self.emit_once(Untied(names, emptied[0] if emptied else None, bool(emptied)))


class OrderProbe(Probe):
    """Sees `fully_shard` fail on a module because its parent was sharded first."""

    def set_up(self) -> None:
        # For each module inside a unit: its path in that unit, and the unit's class.
        self._places: WeakKeyDictionary[nn.Module, tuple[str, str]] = WeakKeyDictionary()
        self._latest: ShardedLate | None = None

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        places = [self._places[module] for module in modules if module in self._places]
        self._latest = ShardedLate(*places[0], current_user_line()) if places else None

    def after_fsdp(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            for path, part in module.named_modules():
                if path:
                    self._places.setdefault(part, (path, type(module).__name__))

    def crashed(self, error: BaseException) -> None:
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if self._latest and "fully_shard" in functions:
            self.emit_once(self._latest)


class FlatteningProbe(Probe):
    """Sees FSDP1 fail to flatten a unit's parameters, because they are not alike."""

    def set_up(self) -> None:
        self._names: dict[int, str] = {}

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        # A wrap policy comes back here for each inner unit, whose names would be too short.
        for module in modules:
            for name, parameter in module.named_parameters():
                self._names.setdefault(id(parameter), name)

    def crashed(self, error: BaseException) -> None:
        innermost = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
        if (variable := _VALIDATED.get(innermost.f_code.co_name)) is None:
            return
        groups = defaultdict(list)
        for tensor in innermost.f_locals.get(variable, ()):
            if "uniform dtype" in str(error):
                groups[str(dtype_name(tensor.dtype))].append(self._names.get(id(tensor), "?"))
            elif "requires_grad" in str(error):
                kind = "trainable" if tensor.requires_grad else "frozen"
                groups[kind].append(self._names.get(id(tensor), "?"))
        if len(groups) > 1:
            fewer, *_, most = sorted(groups, key=lambda kind: len(groups[kind]))
            line = describe_exception(error)[1]
            self.emit(MixedUnit(tuple(groups[fewer]), (fewer, most), line))
