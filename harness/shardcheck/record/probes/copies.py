"""Finds the program's copies of its weights by their values, and follows them from step to step."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.data.fingerprints import Fingerprint
from shardcheck.data.state import Copy
from shardcheck.data.topology import Region
from shardcheck.parallel.parameters import LocalParameter, local_part, region_of
from shardcheck.record.arrays import Array
from shardcheck.record.fingerprints import fingerprint
from shardcheck.record.holders import Holder, holders
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.probe import Probe
from shardcheck.record.tensors import has_values, local_copy

# After the first steps it looks only now and then. A copy that has gone wrong stays wrong.
_DENSE_STEPS, _INTERVAL = 12, 8


class _Place(NamedTuple):
    """How a tensor of the program's may stand for a weight."""

    span: tuple[int, int] | None
    """The elements that do, if it is a shard of a flat parameter."""
    shape: tuple[int, ...]
    region: Region | None

    def fingerprint_in(self, tensor: Tensor) -> Fingerprint:
        local = local_part(tensor)
        local = local[slice(*self.span)] if self.span else local
        region = region_of(tensor) if isinstance(tensor, DTensor) else self.region
        return fingerprint(local_copy(local), self.shape, region)


class _Source(NamedTuple):
    name: str
    place: _Place


class _Weights:
    """The trainable weights at one moment."""

    def __init__(self, inventory: Inventory, found: list[Holder]) -> None:
        self._holders = found
        everything = inventory.parameters
        self._parameters = {n: each for n, each in everything.items() if each.handle.requires_grad}
        weights = (each.weight() for each in everything.values())
        self._storages = {each.untyped_storage().data_ptr() for each in weights if has_values(each)}
        self._values: dict[str, Array] = {}
        self.order = {name: index for index, name in enumerate(everything)}
        self.shapes = {each.shape for each in self._parameters.values()}
        # The weights that a tensor of each shape could stand for.
        self._by_shape: dict[tuple[int, ...], dict[_Place, list[str]]] = defaultdict(dict)
        for name, parameter in self._parameters.items():
            for shape, place in _forms_of(parameter):
                self._by_shape[shape].setdefault(place, []).append(name)

    @functools.cached_property
    def _shared(self) -> set[int]:
        """Entries in these storages count as no copies of their own."""
        return _shared_storages(self._holders)

    def are_apart_from(self, tensor: Tensor) -> bool:
        """Whether it has values of its own. `state_dict()`, for one, may give the weights' own."""
        local = local_part(tensor)
        is_readable = has_values(local) and local.is_floating_point()
        return is_readable and local.untyped_storage().data_ptr() not in self._storages

    def may_be_in(self, tensor: Tensor) -> bool:
        is_known = has_values(tensor) and tuple(tensor.shape) in self._by_shape
        return is_known and self.are_apart_from(tensor) and _storage(tensor) not in self._shared

    def sources_of(self, tensor: Tensor) -> Iterator[_Source]:
        for place, names in self._by_shape[tuple(tensor.shape)].items():
            if not (isinstance(tensor, DTensor) and place.region):
                for name in self._alike(place.fingerprint_in(tensor), names):
                    yield _Source(name, place)

    def include(self, part: Fingerprint) -> bool:
        names = [name for name, each in self._parameters.items() if each.shape == part.shape]
        return bool(names and self._alike(part, names))

    def _alike(self, part: Fingerprint, names: list[str]) -> list[str]:
        for name in names:
            if name not in self._values:
                self._values[name] = np.array(_fingerprint_of(self._parameters[name]).values)
        found = _resemble(np.array([self._values[name] for name in names]), np.array(part.values))
        return [name for name, is_alike in zip(names, found, strict=True) if is_alike]


def _forms_of(parameter: LocalParameter) -> Iterator[tuple[tuple[int, ...], _Place]]:
    """The shapes in which a program gets to see a weight: whole, as a shard, or in a flat one."""
    shape, local, handle = parameter.shape, parameter.weight(), parameter.handle
    if not (has_values(local) and local.is_floating_point()):
        return
    yield shape, _Place(None, shape, None)
    if isinstance(handle, FlatParameter):
        start = int(local.storage_offset() - handle.storage_offset())
        yield tuple(handle.shape), _Place((start, start + len(local)), shape, parameter.region)
    elif local.shape != shape:
        yield tuple(local.shape), _Place(None, shape, parameter.region)


def _fingerprint_of(parameter: LocalParameter) -> Fingerprint:
    return fingerprint(local_copy(parameter.weight()), parameter.shape, parameter.region)


def _resemble(weights: Array, copy: Array) -> Array:
    """For each row, whether `copy` is too much like it for chance, where both have a value.

    With enough values it may be a multiple, as an average that starts from zero is. A constant
    resembles nothing, since it could be a copy of anything.
    """
    _, distinct = np.unique(copy, return_index=True)
    weights, copy = weights[:, distinct], copy[distinct]
    shared = (weights != 0) & (copy != 0)
    count = shared.sum(axis=1)
    with np.errstate(all="ignore"):
        ours, theirs = copy * shared, weights * shared
        distance = np.linalg.norm(ours - theirs, axis=1)
        ours, theirs = ((each - (each.sum(1) / count)[:, None]) * shared for each in (ours, theirs))
        spread = np.linalg.norm(theirs, axis=1)
        correlation = (ours * theirs).sum(axis=1) / (spread * np.linalg.norm(ours, axis=1))
    is_near = (count >= 3) & (distance < 0.05 * spread)
    return np.asarray(is_near | ((count >= 8) & (correlation > 0.99)))


class CopyProbe(Probe):
    """Emits a `Copy` of each holder of copies, before the first step and after the steps.

    A copy that the program calls, such as a teacher, is left out: it is in the inventory, and so
    is compared like any weight.
    """

    def set_up(self) -> None:
        # For each holder, the entries that have been recognised: their shape, and their sources.
        self._known: dict[str, dict[str, tuple[torch.Size, list[_Source]]]] = defaultdict(dict)
        self._recognised_modules: set[str] = set()
        self._seen: set[str] = set()

    def start(self) -> None:
        if self.step == 1:
            self.set_up()
            self._look(0)

    def after_step(self) -> None:
        if self.step <= _DENSE_STEPS or self.step % _INTERVAL == 0:
            self._look(self.step)

    def _look(self, step: int) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            found = [each for each in holders() if _may_hold_weights(each)]
            covered = set(map(id, self.inventory.paths))
            others = [each for each in found if each.tensors or id(each.owner) not in covered]
            weights = _Weights(self.inventory, found)
            for holder in others:
                # A module may be half built, and a tensor of a kind that cannot be read.
                with contextlib.suppress(Exception):
                    self._describe(holder, step, weights, covered)
            self._seen = {holder.name for holder in found}

    def _describe(self, holder: Holder, step: int, weights: _Weights, covered: set[int]) -> None:
        if parameters := _in_module(holder.owner, weights, covered):
            parts = {name: _fingerprint_of(each) for name, each in parameters.items()}
            is_whole = all(each.weight().shape == each.shape for each in parameters.values())
            is_recognised = self._is_recognised(holder.name, parts, weights)
        elif entries := self._in_entries(holder, weights):
            parts = {source.name: source.place.fingerprint_in(each) for source, each in entries}
            is_whole = all(local_part(each).shape == source.place.shape for source, each in entries)
            is_recognised = True
        else:
            return
        is_new = bool(step) and is_recognised and holder.name not in self._seen
        self.emit(Copy(step, holder.name, parts, is_whole, is_recognised, is_new))

    def _is_recognised(self, holder: str, parts: dict[str, Fingerprint], weights: _Weights) -> bool:
        if holder in self._recognised_modules or any(map(weights.include, parts.values())):
            self._recognised_modules.add(holder)
        return holder in self._recognised_modules

    def _in_entries(self, holder: Holder, weights: _Weights) -> list[tuple[_Source, Tensor]]:
        tensors = {key: each for key, each in holder.tensors.items() if weights.may_be_in(each)}
        if not tensors:
            return []
        known = self._known[holder.name]
        for key, (shape, _) in list(known.items()):
            if key not in tensors or tensors[key].shape != shape:
                del known[key]
        taken = {source.name for _, sources in known.values() for source in sources}
        unknown = {key: each for key, each in tensors.items() if key not in known}
        for key, source in _recognise(unknown, weights, taken):
            known.setdefault(key, (tensors[key].shape, []))[1].append(source)
        return [(each, tensors[key]) for key, (_, sources) in known.items() for each in sources]


def _may_hold_weights(holder: Holder) -> bool:
    """Most holders are the rows of a dataset, with token ids."""
    is_module = issubclass(type(holder.owner), nn.Module)
    return is_module or any(each.is_floating_point() for each in holder.tensors.values())


def _storage(tensor: Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def _shared_storages(found: list[Holder]) -> set[int]:
    """Those of a module's parameters, and those that several containers hold.

    Without FSDP a copy's state dict shares the copy's memory and follows it. With FSDP it does not.
    """
    counts = Counter[int]()
    for holder in found:
        with contextlib.suppress(Exception):
            is_module = issubclass(type(holder.owner), nn.Module)
            own = vars(holder.owner)["_parameters"].values() if is_module else ()
            parameters = {_storage(each) for each in own if each is not None and has_values(each)}
            entries = {_storage(each) for each in holder.tensors.values() if has_values(each)}
            counts.update([*parameters, *parameters, *entries])
    return {storage for storage, count in counts.items() if count > 1}


def _recognise(
    tensors: dict[str, Tensor], weights: _Weights, taken: set[str]
) -> Iterator[tuple[str, _Source]]:
    """Tensors that resemble the same weights, as those of cloned layers do, pair up in order."""
    rivals: dict[tuple[_Source, ...], list[str]] = defaultdict(list)
    for key, tensor in tensors.items():
        by_span = defaultdict(list)
        for source in weights.sources_of(tensor):
            if source.name not in taken:
                by_span[source.place.span].append(source)
        for sources in by_span.values():
            rivals[tuple(sorted(sources, key=lambda each: weights.order[each.name]))].append(key)
    for alike, keys in rivals.items():
        if len(alike) == len(keys):
            yield from zip(keys, alike, strict=True)


def _in_module(module: Any, weights: _Weights, covered: set[int]) -> dict[str, LocalParameter]:
    """Its parameters that are shaped like weights. Adds the modules in it to `covered`."""
    if id(module) in covered or not issubclass(type(module), nn.Module):
        return {}
    covered.update(map(id, module.modules()))
    return {
        name: each
        for name, each in Inventory({"": module}).parameters.items()
        if each.shape in weights.shapes and weights.are_apart_from(each.weight())
    }
