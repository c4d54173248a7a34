"""Finds the containers and modules in which a program keeps tensors from one step to the next.

The search starts from the variables on the stack, and reads attributes without running any of the
program's code. Unlike the garbage collector's list of objects, it gives each holder a name that is
the same in every step and in both runs.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.patching.user_code import is_users, module_of, runs_users_code, stack
from shardcheck.scenario import Loop, Scenario

# A longer container is a vocabulary or a data set.
_MOST_ENTRIES = 2048
_MOST_OBJECTS = 20_000
_PLAIN = (str, bytes, int, float, type(None))
# Most of these are empty tables of hooks.
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CLOSED_PACKAGES = ("shardcheck", "torch.distributed", "torch._", "logging", "numpy", "threading")

_Members = list[tuple[str, Any]]
"""Objects, each with what follows its holder's name in an expression for it."""


@dataclass(frozen=True)
class Holder:
    name: str
    """An expression for it, such as `trainer.ema.shadow`."""
    owner: object
    tensors: dict[str, Tensor]
    """Those that it refers to directly."""


def holders() -> Iterator[Holder]:
    """Every reachable module, and every other object that holds a tensor. Parents come first."""
    seen: set[int] = set()
    names: set[str] = set()
    # Inner frames come and go, so the outer ones get to name what both can reach.
    for frame in reversed(list(stack())):
        queue = deque(_variables(frame))
        while queue and len(seen) < _MOST_OBJECTS:
            name, owner = queue.popleft()
            if id(owner) in seen or _is_tensor(owner):
                continue
            seen.add(id(owner))
            members = _members(owner)
            queue.extend((name + key, each) for key, each in members)
            tensors = {key: each for key, each in members if _is_tensor(each)}
            if name not in names and (tensors or issubclass(type(owner), nn.Module)):
                names.add(name)
                yield Holder(name, owner, tensors)


def _is_tensor(value: object) -> bool:
    # `isinstance` asks for `__class__`, which a lazy proxy computes.
    return issubclass(type(value), Tensor)


def _variables(frame: FrameType) -> _Members:
    if module_of(frame).startswith("shardcheck.programs.scenario"):
        return [pair for pair in frame.f_locals.items() if type(pair[1]) in (Loop, Scenario)]
    if module_of(frame).startswith(("shardcheck", "torch.", "runpy", "multiprocessing")):
        return []
    found = {**(frame.f_globals if runs_users_code(frame) else {}), **frame.f_locals}
    return [
        (type(value).__name__ if name == "self" else name, value)
        for name, value in found.items()
        if not issubclass(type(value), _PLAIN) and not name.startswith("__")
    ]


def _members(owner: Any) -> _Members:
    kind = type(owner)
    pairs: Iterator[tuple[str, Any]]
    try:
        if issubclass(kind, dict):
            entries = enumerate(dict.items(owner) if dict.__len__(owner) <= _MOST_ENTRIES else ())
            # Any other key, such as a tensor or its id, differs between the runs.
            pairs = ((f"[{key if type(key) is str else i!r}]", each) for i, (key, each) in entries)
        elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
            items = base.__iter__(owner) if base.__len__(owner) <= _MOST_ENTRIES else ()
            pairs = ((f"[{index}]", each) for index, each in enumerate(items))
        else:
            return [(f".{name}", each) for name, each in _attributes(owner) if _may_hold(each)]
        return [(key, each) for key, each in pairs if not issubclass(type(each), _PLAIN)]
    except Exception:  # Another thread may change it meanwhile, or its class may be odd.
        return []


def _may_hold(value: Any) -> bool:
    kind = type(value)
    return dict.__len__(value) > 0 if issubclass(kind, dict) else not issubclass(kind, _PLAIN)


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(owner)
    if kind is MethodType:
        yield "__self__", owner.__self__
    elif kind is FunctionType:
        yield from _closed_over(owner)
    elif kind is ModuleType:
        if is_users(vars(owner).get("__file__") or "<built-in>"):
            yield from (pair for pair in vars(owner).items() if not pair[0].startswith("__"))
    elif _is_open(kind):
        yield from itertools.chain(_in_dictionary(owner), _in_slots(owner, kind))


def _closed_over(function: FunctionType) -> Iterator[tuple[str, Any]]:
    if is_users(function.__code__.co_filename):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            try:
                yield name, cell.cell_contents
            except ValueError:  # The variable is not bound yet.
                continue


@functools.cache
def _is_open(kind: Any) -> bool:
    if issubclass(kind, nn.Module) or kind in (Loop, Scenario):
        return True
    is_namespace = issubclass(kind, type | ModuleType)
    return not (is_namespace or str(kind.__module__).startswith(_CLOSED_PACKAGES))


def _in_dictionary(owner: object) -> Iterator[tuple[str, Any]]:
    if not type(owner).__dictoffset__:
        return
    found = dict(object.__getattribute__(owner, "__dict__"))
    if issubclass(type(owner), nn.Module):
        yield from found.pop("_modules", {}).items()
        found = {name: each for name, each in found.items() if name not in _OF_EVERY_MODULE or each}
        found.pop("_parameters", None)
    elif issubclass(type(owner), Optimizer):
        found.pop("state", None)  # It is large, and shows in the updates.
    yield from found.items()


def _in_slots(owner: object, kind: Any) -> Iterator[tuple[str, Any]]:
    for slot in _slots(kind):
        try:
            yield slot.__name__, slot.__get__(owner)
        except AttributeError:
            continue


@functools.cache
def _slots(kind: Any) -> list[MemberDescriptorType]:
    namespaces = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (each for namespace in namespaces for each in namespace.values())
    return [each for each in members if type(each) is MemberDescriptorType]
