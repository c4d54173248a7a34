"""Refuses a model that the machine cannot hold, before its weights are loaded or made."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import psutil
import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.errors import BadInput
from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, patch
from shardcheck.programs import look_ahead

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_TRAINING_COPIES = 4  # weights, gradients and Adam's two moments
_LOOK_AHEAD_BYTES = 1 << 27
_GIB = 1 << 30


class SizeLimit:
    """Ends the check, with `fix()` as the advice, if the two runs would not fit in memory."""

    def __init__(self, rank: Rank, fix: Callable[[], str]) -> None:
        self._rank, self._fix, self._memory = rank, fix, total_memory()

    def allows(self, weights: int) -> bool:
        """`weights` is the size of the model's parameters, in bytes."""
        return self._needed(weights) <= self._memory

    def require(self, what: str, model: nn.Module) -> None:
        parameters = list(model.parameters())
        if not self.allows(_bytes_of(parameters)):
            self.refuse(what, parameters)

    def refuse(self, what: str, parameters: list[nn.Parameter], is_whole: bool = True) -> NoReturn:
        count = sum(parameter.numel() for parameter in parameters)
        cause = (
            f"{what} is too large for this machine: it has {'' if is_whole else 'at least '}"
            f"{count:,} parameters, to train it with and without FSDP takes about "
            f"{self._needed(_bytes_of(parameters)) / _GIB:,.0f} GiB, "
            f"and there are {self._memory / _GIB:,.0f} GiB."
        )
        self._rank.end(BadInput(cause, self._fix()))

    def _needed(self, weights: int) -> int:
        # Both runs are alive at once. Each rank of the reference holds an unsharded model, and the
        # shards of the FSDP run add up to one more.
        return weights * (self._rank.world_size + 1) * _TRAINING_COPIES


def total_memory() -> int:
    """The bytes of all visible GPUs, or on the CPU those of the machine or its container."""
    if device().type == "cuda":
        return torch.cuda.get_device_properties(device()).total_memory * torch.cuda.device_count()
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory


def _bytes_of(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters)


class _NewParameters:
    """Counts the parameters that a program makes, and ends it if they are going to be too many."""

    def __init__(self, limit: SizeLimit) -> None:
        self._limit = limit
        self._alive = WeakIdKeyDictionary()
        self._kept: list[nn.Module] = []
        """The modules made on the meta device, which count even if the program drops them."""
        self._foreseen = 0
        self._is_on_meta = False

    def add(self, module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        # Skip DTensor shards, FlatParameters and views into them: FSDP makes those from parameters
        # that have been counted already.
        if type(parameter) is not nn.Parameter or (parameter.is_meta and not self._is_on_meta):
            return
        if (
            parameter not in self._alive
            and parameter.nbytes == parameter.untyped_storage().nbytes()
        ):
            self._alive[parameter] = None
            if self._is_on_meta:
                self._kept.append(module)
            if parameter.numel() >= look_ahead.LARGE:
                self.expect(0)

    def expect(self, more: int) -> None:
        """`more` bytes are about to be allocated."""
        if self._is_on_meta:
            return
        weights = self._bytes() + more
        is_unforeseen = weights > self._foreseen + _LOOK_AHEAD_BYTES and self._limit.allows(weights)
        if is_unforeseen and (running := list(look_ahead.constructors())):
            # Making weights up to the limit would take minutes on a large machine.
            self._is_on_meta = True
            foreseen = look_ahead.in_a_fork(running[-1], self._bytes)
            if foreseen is None:
                return
            self._is_on_meta = False
            # Without an answer there is no second try, which would take as long.
            self._foreseen = foreseen or sys.maxsize
            weights = max(weights, foreseen)
        if not self._limit.allows(weights):
            self._is_on_meta = True
            self._kept += [frame.f_locals["self"] for frame in look_ahead.constructors()]
            look_ahead.finish_on_meta(self._refuse)

    def _bytes(self) -> int:
        return _bytes_of(self._alive.keys())

    def _refuse(self, is_whole: bool) -> NoReturn:
        self._limit.refuse("The model", list(self._alive.keys()), is_whole)


def guard_new_models(limit: SizeLimit) -> None:
    """Applies `limit` to the models that a program builds, layer by layer or on the meta device."""
    parameters, signature_of = _NewParameters(limit), functools.cache(inspect.signature)
    parents: WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = WeakKeyDictionary()
    weighed: WeakSet[nn.Module] = WeakSet()

    def adopt(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        if child is None or child in parents:
            return
        parents[child] = weakref.ref(parent)
        # A module that `deepcopy` made has registered neither its parameters nor its parts.
        for name, parameter in child._parameters.items():
            parameters.add(child, name, parameter)
        for name, part in child._modules.items():
            adopt(child, name, part)

    def to_empty(real: Function, module: nn.Module, **kwargs: Any) -> Any:
        # FSDP1 materialises one module at a time, so this looks for the model around it.
        lineage = [module]
        while (parent := parents.get(lineage[-1], lambda: None)()) is not None:
            if parent in lineage:
                break
            lineage.append(parent)
        if lineage[-1] not in weighed or lineage[-1] is module:
            weighed.add(lineage[-1])
            limit.require("The model", lineage[-1])
        return real(module, **kwargs)

    def make_matrix(real: Function, /, *args: Any, **kwargs: Any) -> Any:
        # A single weight matrix can exhaust the memory before it is registered. The first two
        # arguments of both `nn.Linear` and `nn.Embedding` are its dimensions.
        given = signature_of(real).bind(*args, **kwargs).arguments
        _, rows, columns, *_ = given.values()
        is_real = torch.device(given.get("device") or torch.get_default_device()).type != "meta"
        if is_real and int(rows * columns) >= look_ahead.LARGE:
            itemsize = (given.get("dtype") or torch.get_default_dtype()).itemsize
            parameters.expect(int(rows * columns) * itemsize)
        return real(*args, **kwargs)

    register_module_parameter_registration_hook(parameters.add)
    register_module_module_registration_hook(adopt)
    patch(nn.Linear, "__init__", make_matrix)
    patch(nn.Embedding, "__init__", make_matrix)
    patch(nn.Module, "to_empty", to_empty)
