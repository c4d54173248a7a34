"""Moves what a program places on a GPU that does not exist: to the CPU, or to a shared GPU.

The functions themselves are patched. A `TorchFunctionMode` would be off in other threads and
during the recomputation of a checkpoint.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.jit import _builtins
from torch.utils import _device

from shardcheck.patching import (
    Function,
    converting,
    patch,
    patch_everywhere,
)

_CUDA_NAME = re.compile(r"cuda(:\d+)?")
_OTHER_FACTORIES = (
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("normal", "rand_like", "randint_like", "randn_like"),
)
_TENSOR_FACTORIES = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")


class DeviceMap:
    """Converts a device, given in any of torch's ways. It calls `on_use` when that changes one."""

    def __init__(self, device: torch.device, on_use: Callable[[], None]) -> None:
        self.device, self.on_use = device, on_use

    def __call__(self, device: Any) -> Any:
        if not _is_cuda(device):
            return device
        self.on_use()
        return self.device

    def kind(self, device_type: Any) -> Any:
        return self(device_type).type if _is_cuda(device_type) else device_type

    def mapping(self, devices: Any) -> Any:
        """Converts a `map_location` or a `device_map`."""
        if isinstance(devices, dict):
            return {key: self.mapping(device) for key, device in devices.items()}
        return str(self(devices)) if _is_cuda(devices) else devices


class _SharedGpus(DeviceMap):
    def __init__(self, count: int) -> None:
        super().__init__(torch.device("cuda"), on_use=lambda: None)
        self._count = count

    def __call__(self, device: Any) -> Any:
        if not _is_cuda(device):
            return device
        if isinstance(device, int):
            return device % self._count if device > 0 else device
        index = torch.device(device).index
        return device if index is None else torch.device("cuda", index % self._count)

    def mapping(self, devices: Any) -> Any:
        return self(devices) if isinstance(devices, int) else super().mapping(devices)


def place_on(place: DeviceMap) -> None:
    """For a rank that has no GPU."""

    def cuda(_real: Function, tensor: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return tensor.to(place("cuda"))

    _convert_device_arguments(place)
    patch(Tensor, "cuda", cuda)
    patch(torch.cuda, "set_device", lambda _real, device: place.on_use())
    _patch_distributed(place)


def wrap_gpu_indices(count: int) -> DeviceMap:
    """For ranks that share `count` GPUs: `cuda:N` becomes GPU N modulo `count`.

    Each rank keeps its own LOCAL_RANK, and programs use that as the index of its GPU.
    """
    place = _SharedGpus(count)

    def get_index(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return place(original(*args, **kwargs))

    def each(ids: Any) -> Any:
        return ids and [place(device) for device in ids]

    _convert_device_arguments(place)
    patch(Tensor, "cuda", converting(1, "device", place))
    # The functions of `torch.cuda` and `torch.accelerator`, and DDP, read a device through these.
    modules = torch._utils, torch.cuda._utils, torch.accelerator._utils
    for module in modules:
        patch_everywhere(module, "_get_device_index", get_index)
    patch(torch.cuda, "get_rng_state", converting(0, "device", place))
    patch(torch.cuda, "set_rng_state", converting(1, "device", place))
    patch(dist, "barrier", converting(2, "device_ids", each))
    return place


def _convert_device_arguments(place: DeviceMap) -> None:
    _patch_factories(place)
    # This restores a storage to its `map_location`, or else to where it was saved from.
    patch(torch.serialization, "default_restore_location", converting(1, "location", place.mapping))
    patch(Tensor, "to", converting(1, "device", place))
    patch(torch._C._nn, "_parse_to", converting(0, "device", place))
    patch(FullyShardedDataParallel, "__init__", converting(-1, "device_id", place))
    patch(dist, "broadcast_object_list", converting(3, "device", place))


def _is_cuda(device: object) -> bool:
    if isinstance(device, str):
        return _CUDA_NAME.fullmatch(device) is not None
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def patch_factory(name: str, wrapper: Function) -> None:
    """Patches `torch.<name>`, which TorchScript and `with torch.device(...)` must still know."""
    # Both of these cached tables must be made from the real functions.
    _device._device_constructors()
    operator = _builtins._find_builtin(getattr(torch, name))
    patch(torch, name, wrapper)
    if operator:
        _builtins._register_builtin(getattr(torch, name), operator)


def _patch_factories(place: DeviceMap) -> None:
    def by_keyword(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = place(kwargs["device"])
        if place.device.type == "cpu":
            kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    constructors = (function.__name__ for function in _device._device_constructors())
    for name in {*_OTHER_FACTORIES, *constructors} & vars(torch).keys():
        patch_factory(name, by_keyword)
    for name in _TENSOR_FACTORIES:
        patch(Tensor, name, by_keyword)
    patch(_device.DeviceContext, "__init__", converting(1, "device", place))
    patch(torch, "set_default_device", converting(0, "device", place))


def _patch_distributed(place: DeviceMap) -> None:
    def no_ids(ids: Any) -> None:
        return None

    patch(DeviceMesh, "__init__", converting(1, "device_type", place.kind))
    patch(nn.parallel.DistributedDataParallel, "__init__", converting(2, "device_ids", no_ids))
    patch(dist, "barrier", converting(2, "device_ids", no_ids))
    # NCCL takes the ranks' tensors stacked or concatenated, and gloo only concatenated.
    for name in {"all_gather_into_tensor", "all_gather_single"} & vars(dist).keys():
        patch(dist, name, converting(0, "output_tensor", _flat))
        patch(dist, name, converting(1, "input_tensor", _flat))


def _flat(tensor: Tensor) -> Tensor:
    return tensor.view(-1) if tensor.is_contiguous() else tensor
