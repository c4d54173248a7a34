"""The values that a module's code reads by name, among which may be a rank's number of heads."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh
from torch.overrides import TorchFunctionMode

from shardcheck.oracles.twin.recording import Recording
from shardcheck.parallel.parameters import class_name

_ABOUT_RANKS = frozenset({"get_rank", "get_local_rank", "get_world_size"})
_VIEWS = (Tensor.view, Tensor.reshape, Tensor.unflatten, torch.reshape)

Holder = dict[str, Any] | CellType


@dataclass(frozen=True, eq=False)
class OtherValue:
    """Another value for a constant, in every module of one class."""

    name: str
    holders: tuple[Holder, ...]
    ranks: int
    is_rank_count: bool
    """If so, it becomes 1. Any other is taken for a rank's share, and multiplied by `ranks`."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = [_read(holder, self.name) for holder in self.holders]
        for holder, value in zip(self.holders, before, strict=True):
            _write(holder, self.name, 1 if self.is_rank_count else value * self.ranks)
        try:
            yield
        finally:
            for holder, value in zip(self.holders, before, strict=True):
                _write(holder, self.name, value)


class MoreHeads(TorchFunctionMode):
    """Multiplies `n` in a view of the features as `(n, -1)`, for an `n` that has no name."""

    name, is_rank_count = "number of heads", False

    def __init__(self, widths: frozenset[int], ranks: int) -> None:
        super().__init__()
        self._widths, self._ranks = widths, ranks

    def applied(self) -> "MoreHeads":
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _VIEWS and args[0].ndim and args[0].shape[-1] in self._widths:
            is_packed = isinstance(args[-1], Sequence)
            sizes = list(args[-1] if is_packed else args[1:])
            adds_a_dimension = func is Tensor.unflatten or len(sizes) > args[0].ndim
            if adds_a_dimension and len(sizes) > 1 and sizes[-1] == -1:
                sizes[-2] *= self._ranks
                args = (*(args[:-1] if is_packed else args[:1]), sizes)
        return func(*args, **(kwargs or {}))


Change = OtherValue | MoreHeads
"""A way in which the unsharded model may differ from one that is written for its shards."""


def possible_changes(recording: Recording, module: nn.Module) -> list[OtherValue]:
    holders: dict[str, dict[int, Holder]] = {}
    for each in recording.paths:
        if class_name(each) == class_name(module):
            for name, holder in _variables(recording, each):
                if type(value := _read(holder, name)) is int and value > 0:
                    holders.setdefault(name, {})[id(holder)] = holder
    ranks, counts, shares = recording.ranks, [], []
    for name, by_id in holders.items():
        found = tuple(by_id.values())
        shares.append(OtherValue(name, found, ranks, is_rank_count=False))
        if all(_read(holder, name) == ranks for holder in found):
            counts.append(OtherValue(name, found, ranks, is_rank_count=True))
    return [*counts, *shares]


def knows_of_ranks(recording: Recording, module: nn.Module) -> bool:
    """Such code is written for shards, so what it does with whole tensors means nothing."""
    if any(_ABOUT_RANKS & _names_in(function.__code__) for function in _methods(module)):
        return True
    values = (_read(holder, name) for name, holder in _variables(recording, module))
    return any(isinstance(value, DeviceMesh | dist.ProcessGroup) for value in values)


def _variables(recording: Recording, module: nn.Module) -> Iterator[tuple[str, Holder]]:
    """The module's attributes, those of its config, globals, and the variables of closures."""
    attributes = recording.attributes[module]
    for function in _methods(module):
        names = sorted(_names_in(function.__code__))
        holders = [attributes, function.__globals__]
        for value in [holder[name] for holder in holders for name in names if name in holder]:
            is_code = callable(value) or isinstance(value, ModuleType | Tensor)
            if not is_code and isinstance(getattr(value, "__dict__", None), dict):
                holders.append(vars(value))
        yield from ((name, holder) for holder in holders for name in names if name in holder)
        yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _methods(module: nn.Module) -> list[FunctionType]:
    """`forward`, and the methods that it reaches."""
    names, methods = ["forward"], []
    for name in names:  # `names` grows during the loop.
        method = inspect.unwrap(getattr(type(module), name, None))  # type: ignore[arg-type]
        is_own = name == "forward" or not hasattr(nn.Module, name)
        if is_own and isinstance(method, FunctionType):
            methods.append(method)
            names += sorted(_names_in(method.__code__).difference(names))
    return methods


def _names_in(code: CodeType) -> set[str]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _read(holder: Holder, name: str) -> Any:
    if isinstance(holder, dict):
        return holder[name]
    try:
        return holder.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None


def _write(holder: Holder, name: str, value: int) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    else:
        holder.cell_contents = value
