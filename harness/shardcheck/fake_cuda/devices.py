"""Moves what a program places on a GPU that does not exist: to the CPU, or to a shared GPU.

torch's functions are monkey-patched one by one. A `TorchFunctionMode` would not do, because it is
inactive in other threads and during the recomputation of activation checkpointing.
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

from shardcheck.patching import Function, converting, patch, patch_everywhere, returning
from shardcheck.patching.user_only import show_to_users

_CUDA_NAME = re.compile(r"cuda(:\d+)?")
_OTHER_FACTORIES = (
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("normal", "rand_like", "randint_like", "randn_like"),
)
"""Functions that take `device=`, and that torch's own `_device_constructors` leaves out."""
_TENSOR_FACTORIES = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")


class DeviceMap:
    """Maps every CUDA device to `device`.

    A CUDA device may be given as a string, an index or a `torch.device`. Any other value is
    returned as it is. `note` adds a line to the notes of the report.
    """

    def __init__(
        self, device: torch.device, note: Callable[[str], None] = lambda text: None
    ) -> None:
        self.device, self.note, self.is_used = device, note, False

    def use(self) -> None:
        """Called whenever the program asks for CUDA or NCCL."""
        self.is_used = True
        self.note("The script asks for CUDA or NCCL; they were mapped to the CPU and gloo.")

    def __call__(self, device: Any) -> Any:
        if not _is_cuda(device):
            return device
        self.use()
        return self.device

    def device_type(self, device_type: Any) -> Any:
        """Converts a `device_type` argument, which must stay a string."""
        return self(device_type).type if _is_cuda(device_type) else device_type

    def mapping(self, devices: Any) -> Any:
        """Converts a `map_location` or a `device_map`."""
        if isinstance(devices, dict):
            return {key: self.mapping(device) for key, device in devices.items()}
        return str(self(devices)) if _is_cuda(devices) else devices


class _SharedGpus(DeviceMap):
    """Maps GPU N to GPU N modulo `count`."""

    def __init__(self, count: int) -> None:
        super().__init__(torch.device("cuda"))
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


def move_to_cpu(place: DeviceMap) -> None:
    """For a rank that has no GPU: whatever is sent to a CUDA device goes to `place.device`."""

    def cuda(_real: Function, tensor: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return tensor.to(place("cuda"))

    _convert_device_arguments(place)
    patch(Tensor, "cuda", cuda)
    patch(torch.cuda, "set_device", lambda _real, device: place.use())
    patch(DeviceMesh, "__init__", converting(1, "device_type", place.device_type))
    without_device_ids = converting(2, "device_ids", returning(None))
    patch(nn.parallel.DistributedDataParallel, "__init__", without_device_ids)
    patch(dist, "barrier", without_device_ids)


def wrap_gpu_indices(count: int, ranks: int) -> DeviceMap:
    """For `ranks` that share `count` GPUs: `cuda:N` becomes GPU N modulo `count`.

    Each rank keeps its own LOCAL_RANK, which programs use as the index of the rank's GPU. Returns
    the map, for the integrations whose libraries pass a device straight to native code.
    """
    place = _SharedGpus(count)

    def get_index(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return place(original(*args, **kwargs))

    def convert_ids(ids: Any) -> Any:
        return ids and [place(device) for device in ids]

    _convert_device_arguments(place)
    patch(Tensor, "cuda", converting(1, "device", place))
    # DDP, `torch.cuda` and `torch.accelerator` parse device arguments with `_get_device_index`.
    for module in (torch._utils, torch.cuda._utils, torch.accelerator._utils):
        patch_everywhere(module, "_get_device_index", get_index)
    patch(torch.cuda, "get_rng_state", converting(0, "device", place))
    patch(torch.cuda, "set_rng_state", converting(1, "device", place))
    patch(dist, "barrier", converting(2, "device_ids", convert_ids))
    # A script that spawns one process for each GPU would otherwise be checked on a single rank.
    for module in (torch.cuda, torch.accelerator):
        show_to_users(module, {"device_count": lambda: ranks}, on_use=lambda: None)
    return place


def _convert_device_arguments(place: DeviceMap) -> None:
    """Passes the device arguments of torch's functions through `place`."""

    def convert_keyword(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = place(kwargs["device"])
        if place.device.type == "cpu":
            kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    constructors = (function.__name__ for function in _device._device_constructors())
    for name in {*_OTHER_FACTORIES, *constructors} & vars(torch).keys():
        patch_factory(name, convert_keyword)
    for name in _TENSOR_FACTORIES:
        patch(Tensor, name, convert_keyword)
    patch(_device.DeviceContext, "__init__", converting(1, "device", place))
    patch(torch, "set_default_device", converting(0, "device", place))
    # `torch.load` calls this with its `map_location`, or else with the device that was saved from.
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
    """Patches `torch.<name>` so that TorchScript and `with torch.device(...)` still work on it."""
    # Each of those two recognises a factory by identity, in a table that is built on first use.
    # Build both tables now, from the real functions, and then add the wrapper to TorchScript's.
    _device._device_constructors()
    operator = _builtins._find_builtin(getattr(torch, name))
    patch(torch, name, wrapper)
    if operator:
        _builtins._register_builtin(getattr(torch, name), operator)
