"""Refuses a model that the machine cannot hold, before its weights are loaded or made."""

import functools
import inspect
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.errors import BadInput, Refuse
from shardcheck.patching import Function, patch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_TRAINING_COPIES = 4  # weights, gradients and Adam's two moments
_WORTH_COUNTING = 1 << 16
_GIB = 1 << 30


@dataclass(frozen=True)
class SizeLimit:
    """Both runs are alive at once, and each rank of the reference holds a whole model."""

    memory: int
    models: float
    """How many whole models must fit in `memory`."""
    fix: str
    refuse: Refuse

    def require(self, what: str, weights: int) -> None:
        """`weights` is the size of the model's parameters, in bytes."""
        needed = weights * self.models * _TRAINING_COPIES
        if needed <= self.memory:
            return
        error = BadInput(
            f"{what} is too large for this machine: to train it with and without FSDP takes "
            f"about {needed / _GIB:,.0f} GiB, and there are {self.memory / _GIB:,.0f} GiB.",
            self.fix,
        )
        self.refuse(error)


def size_limit(device: torch.device, world_size: int, fix: str, refuse: Refuse) -> SizeLimit:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        return SizeLimit(memory * torch.cuda.device_count(), world_size + 1, fix, refuse)
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return SizeLimit(memory, world_size + 1, fix, refuse)


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())


def guard_new_models(limit: SizeLimit) -> None:
    """Watches the models that a program builds itself, layer by layer or on the meta device."""
    alive, signature_of = WeakIdKeyDictionary(), functools.cache(inspect.signature)

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        # Shards, flat parameters and views are FSDP's copies of what has been counted.
        if type(parameter) is not nn.Parameter or parameter.numel() < _WORTH_COUNTING:
            return
        if not parameter.is_meta and parameter.nbytes == parameter.untyped_storage().nbytes():
            alive[parameter] = parameter.nbytes
            limit.require("The model", sum(alive.values()))

    def to_empty(real: Function, module: nn.Module, **kwargs: Any) -> Any:
        limit.require("The model", weight_bytes(module))
        return real(module, **kwargs)

    def make_matrix(real: Function, /, *args: Any, **kwargs: Any) -> Any:
        # One of these can exhaust the memory before it is registered.
        given = signature_of(real).bind(*args, **kwargs).arguments
        _, rows, columns, *_ = given.values()
        if torch.device(given.get("device") or torch.get_default_device()).type != "meta":
            itemsize = (given.get("dtype") or torch.get_default_dtype()).itemsize
            limit.require("The model", int(rows * columns) * itemsize)
        return real(*args, **kwargs)

    register_module_parameter_registration_hook(count)
    patch(nn.Linear, "__init__", make_matrix)
    patch(nn.Embedding, "__init__", make_matrix)
    patch(nn.Module, "to_empty", to_empty)
