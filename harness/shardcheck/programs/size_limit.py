"""Refuses a model that the machine cannot hold, before its weights are loaded or made."""

import functools
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.errors import BadInput
from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, patch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_TRAINING_COPIES = 4  # weights, gradients and Adam's two moments
_MIN_COUNTED_ELEMENTS = 1 << 16
_GIB = 1 << 30


class SizeLimit:
    """Ends the check, with `fix` as the advice, if the two runs would not fit in memory."""

    def __init__(self, rank: Rank, fix: str) -> None:
        self._rank, self._fix, self._memory = rank, fix, _total_memory()

    def require(self, what: str, weights: int) -> None:
        """`weights` is the size of the model's parameters, in bytes."""
        # Both runs are alive at once. Each rank of the reference holds an unsharded model, and the
        # shards of the FSDP run add up to one more.
        needed = weights * (self._rank.world_size + 1) * _TRAINING_COPIES
        if needed > self._memory:
            cause = (
                f"{what} is too large for this machine: to train it with and without FSDP takes "
                f"about {needed / _GIB:,.0f} GiB, and there are {self._memory / _GIB:,.0f} GiB."
            )
            self._rank.end(BadInput(cause, self._fix))


def _total_memory() -> int:
    """The bytes of all visible GPUs, or on the CPU those of the machine or its container."""
    if device().type == "cuda":
        return torch.cuda.get_device_properties(device()).total_memory * torch.cuda.device_count()
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())


def guard_new_models(limit: SizeLimit) -> None:
    """Applies `limit` to the models that a program builds, layer by layer or on the meta device."""
    alive, signature_of = WeakIdKeyDictionary(), functools.cache(inspect.signature)

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        # Skip DTensor shards, FlatParameters and views into them: FSDP makes those from parameters
        # that have been counted already.
        if type(parameter) is not nn.Parameter or parameter.numel() < _MIN_COUNTED_ELEMENTS:
            return
        if not parameter.is_meta and parameter.nbytes == parameter.untyped_storage().nbytes():
            alive[parameter] = parameter.nbytes
            limit.require("The model", sum(alive.values()))

    def to_empty(real: Function, module: nn.Module, **kwargs: Any) -> Any:
        limit.require("The model", weight_bytes(module))
        return real(module, **kwargs)

    def make_matrix(real: Function, /, *args: Any, **kwargs: Any) -> Any:
        # A single weight matrix can exhaust the memory before `count` sees it. The first two
        # arguments of both `nn.Linear` and `nn.Embedding` are its dimensions.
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
