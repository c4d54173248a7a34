"""What became of the model's tensors between its construction and its first forward."""

import math
import traceback
import weakref
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.data.facts import ShardedLate, Unfilled, Untied
from shardcheck.data.finding import Location
from shardcheck.data.layout import Layout
from shardcheck.parallel.parameters import Slot, local_part, parameter_slots, tensor_in
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.autograd import version_of
from shardcheck.record.probes.probe import Emit, Probe

_origins: WeakIdKeyDictionary = WeakIdKeyDictionary()


class UnfilledProbe(Probe):
    """In deterministic mode, torch fills empty memory with NaN, the largest integer or True."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._emptied: dict[Slot, tuple[weakref.ref[Tensor], int]] = {}
        self._location: Location | None = None

    def after_to_empty(self, module: nn.Module) -> None:
        self._location = current_user_line() or self._location
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                self._emptied[part, name] = weakref.ref(buffer), version_of(buffer)

    def start(self, layout: Layout) -> None:
        parameters = self.inventory.parameters
        names = [name for name, parameter in parameters.items() if _has_filler(parameter.weight())]
        names += [
            self.inventory.name_of(slot)
            for slot in self._emptied
            if slot[0] in self.inventory.paths and self._is_unfilled(slot)
        ]
        if names:
            self.tell(Unfilled(tuple(names), self._location))
        elif empty := [n for n, buffer in self.inventory.buffers().items() if _has_filler(buffer)]:
            self.tell(Unfilled(tuple(empty), None, may_be_scratch=True))

    def _is_unfilled(self, slot: Slot) -> bool:
        buffer: Tensor | None = getattr(*slot, None)
        if buffer is None or not buffer.numel():
            return False
        if buffer.dtype != torch.bool:
            return _has_filler(local_part(buffer))
        emptied, version = self._emptied[slot]
        return version_of(buffer) == version and bool(buffer.all()) and emptied() is buffer


def _has_filler(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.isnan(abs(tensor.sum().item())) and bool(tensor.isnan().any())
    return tensor.itemsize > 1 and bool((tensor == torch.iinfo(tensor.dtype).max).any())


class TieProbe(Probe):
    """Remembers which tensor each slot held before FSDP or `to_empty` first replaced it."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._lineage: dict[Slot, object] = {}
        self._emptied: dict[Slot, Location | None] = {}

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            self._remember(module)

    def before_to_empty(self, module: nn.Module) -> None:
        self._remember(module)
        if any(tensor_in(slot).is_meta for slot in _slots_under(module)):
            self._emptied.update(dict.fromkeys(_slots_under(module), current_user_line()))

    def _remember(self, module: nn.Module) -> None:
        for slot in _slots_under(module):
            if slot not in self._lineage:
                self._lineage[slot] = _origin_of(tensor_in(slot))

    def start(self, layout: Layout) -> None:
        families: dict[object, dict[Slot, str]] = {}
        for name, parameter in self.inventory.parameters.items():
            # FSDP keeps a tie inside one unit by itself, whatever the slots hold meanwhile.
            for slot in parameter.slots:
                origin = self._lineage.get(slot) or _origin_of(parameter.handle)
                families.setdefault(origin, {})[slot] = name
        for family in families.values():
            if len(set(family.values())) > 1:
                emptied = [self._emptied[slot] for slot in family if slot in self._emptied]
                names = tuple(map(self.inventory.name_of, family))
                self.tell(Untied(names, emptied[0] if emptied else None, bool(emptied)))


def _slots_under(module: nn.Module) -> Iterator[Slot]:
    return (slot for part in module.modules() for slot in parameter_slots(part))


def _origin_of(tensor: Tensor) -> object:
    """A mark that outlives the tensor, so that remembering it keeps no memory alive."""
    return _origins.setdefault(tensor, object())


class OrderProbe(Probe):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._places: WeakKeyDictionary[nn.Module, tuple[str, str]] = WeakKeyDictionary()
        self._latest: ShardedLate | None = None

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        place = next(filter(None, map(self._places.get, modules)), None)
        self._latest = ShardedLate(*place, current_user_line()) if place else None

    def after_fsdp(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            for path, part in module.named_modules():
                if path:
                    self._places.setdefault(part, (path, type(module).__name__))

    def crashed(self, error: BaseException) -> None:
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if self._latest and "fully_shard" in functions:
            self.tell(self._latest)
