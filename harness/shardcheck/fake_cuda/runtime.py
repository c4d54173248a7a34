"""Lets a script that was written for CUDA run in a rank that has only a CPU.

Only the user's code sees the imitation of `torch.cuda`. torch and other libraries still see the
real module, because they would go on to call CUDA kernels if `is_available()` were true.
"""

import contextlib
import sys
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend

from shardcheck.fake_cuda.devices import DeviceMap, move_to_cpu
from shardcheck.patching import Function, converting, override, patch, returning
from shardcheck.patching.user_code import runs_users_code
from shardcheck.patching.user_only import show_to_users, stand_in

_NAME = "CPU standing in for a GPU"
_CAPABILITY = (8, 0)
_NO_EFFECT = (
    *("empty_cache", "init", "ipc_collect", "reset_accumulated_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached", "reset_peak_memory_stats"),
    *("set_device_idx", "set_device_index", "set_per_process_memory_fraction", "set_stream"),
    "synchronize",
)
"""Functions of `torch.cuda` and `torch.accelerator` that have nothing to do on a CPU."""
_MEMORY_COUNTERS = ("memory_allocated", "memory_cached", "memory_reserved")
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long")


def imitate_cuda(place: DeviceMap) -> None:
    """Shows the user's code one GPU for each rank. This cannot be undone in this process."""
    move_to_cpu(place)
    common = _common_attributes()
    show_to_users(torch.cuda, common | _cuda_attributes(), place.on_use)
    current = {
        "current_accelerator": returning(torch.device("cuda")),
        "device_index": returning(contextlib.nullcontext()),
    }
    show_to_users(torch.accelerator, common | current, place.on_use)
    show_to_users(torch.cuda.nccl, {"version": returning((2, 28, 0))}, place.on_use)
    show_to_users(torch.cuda.nvtx, _nvtx_attributes(), place.on_use)
    show_to_users(torch.version, {"cuda": "12.8"}, place.on_use)
    show_to_users(dist, {"is_nccl_available": returning(True)}, place.on_use)
    show_to_users(torch, _device_classes(place), lambda: None)
    override(Tensor, "is_cuda", property(_is_cuda_to_users))
    patch(Tensor, "record_stream", returning(None))
    _patch_mixed_precision(place)
    patch(torch.nn.attention, "sdpa_kernel", converting(0, "backends", _with_math_backend))
    # `fork_rng` would save and restore the RNG state of each GPU that it is given.
    patch(torch.random, "fork_rng", converting(0, "devices", returning([])))


def _is_cuda_to_users(tensor: Tensor) -> bool:
    return tensor.is_cpu and runs_users_code(sys._getframe(1))


def _common_attributes() -> dict[str, Any]:
    """What `torch.cuda` and `torch.accelerator` have in common."""
    rank = returning(dist.get_rank())
    return {
        **dict.fromkeys(_NO_EFFECT, returning(None)),
        **dict.fromkeys(_MEMORY_COUNTERS, returning(0)),
        **{f"max_{counter}": returning(0) for counter in _MEMORY_COUNTERS},
        **dict.fromkeys(("current_device", "current_device_idx", "current_device_index"), rank),
        **dict.fromkeys(("current_stream", "default_stream"), returning(_Stream())),
        "is_available": returning(True),
        "device_count": returning(dist.get_world_size()),
        "memory_stats": returning(defaultdict(int)),
    }


def _cuda_attributes() -> dict[str, Any]:
    memory = psutil.virtual_memory().total
    major, minor = _CAPABILITY
    properties = SimpleNamespace(
        name=_NAME, total_memory=memory, major=major, minor=minor, multi_processor_count=1
    )
    return {
        **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TENSOR_TYPES},
        **dict.fromkeys(("device", "stream"), returning(contextlib.nullcontext())),
        **dict.fromkeys(("is_bf16_supported", "is_initialized"), returning(True)),
        "Event": _Event,
        "Stream": _Stream,
        "get_device_capability": returning(_CAPABILITY),
        "get_device_name": returning(_NAME),
        "get_device_properties": returning(properties),
        "mem_get_info": returning((memory, memory)),
        "initial_seed": torch.initial_seed,
        "utilization": returning(0),
        "memory_summary": returning(""),
        # Dropout draws from the CPU's generator here, so that is the RNG state to save and restore.
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state_all": lambda new_states: torch.set_rng_state(next(iter(new_states))),
    }


def _nvtx_attributes() -> dict[str, Any]:
    # Unlike `nullcontext`, this also works as a decorator, as `nvtx.range` does.
    quiet = contextlib.contextmanager(lambda *_, **__: iter([None]))
    return {"range": quiet, **dict.fromkeys(("mark", "range_pop", "range_push"), returning(None))}


class _Stream(contextlib.nullcontext[None]):
    """Stands in for `torch.cuda.Stream`. The CPU works in order, so nothing needs waiting for."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()

    synchronize = wait_event = wait_stream = returning(None)
    query = returning(True)

    def record_event(self, event: "_Event | None" = None) -> "_Event":
        event = event or _Event()
        event.record()
        return event


class _Event:
    """Stands in for `torch.cuda.Event`, and measures wall time."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.record()

    synchronize = wait = returning(None)
    query = returning(True)

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event.seconds - self.seconds) * 1000


def _device_classes(place: DeviceMap) -> dict[str, type]:
    """Versions of `torch.device` and `torch.Generator` that give the CPU when asked for CUDA."""
    real_device, real_generator = torch.device, torch.Generator

    def make_device(type: Any, index: Any = None) -> Any:
        placed = place(type)
        if placed is type and index is not None:
            return real_device(type, index)
        return real_device(placed)

    return {
        "device": stand_in(real_device, make_device),
        "Generator": stand_in(real_generator, lambda device="cpu": real_generator(place(device))),
    }


def _patch_mixed_precision(place: DeviceMap) -> None:
    def autocast(
        init: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # Libraries enter `autocast("cuda", enabled=False)` on any device. That must not call
        # `place.on_use`, which makes the report say that the script asks for CUDA.
        is_on = kwargs.get("enabled", args[0] if args else True)
        if device_type == "cuda":
            device_type = place.device_type(device_type) if is_on else place.device.type
            dtype = dtype or torch.float16
        init(self, device_type, dtype, *args, **kwargs)

    def scaler(init: Function, self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        init(self, place.device_type(device), *args, **kwargs)

    patch(torch.autocast, "__init__", autocast)
    patch(torch.amp.GradScaler, "__init__", scaler)
    for name in ("group_norm", "layer_norm"):
        patch(torch.nn.functional, name, _in_float32_under_autocast)


def _in_float32_under_autocast(function: Function, *args: Any, **kwargs: Any) -> Any:
    """CUDA's autocast runs norms in fp32. The CPU's does not, and a norm refuses mixed dtypes."""
    if not torch.is_autocast_enabled("cpu"):
        return function(*args, **kwargs)

    def upcast(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) else value

    return function(*map(upcast, args), **{key: upcast(value) for key, value in kwargs.items()})


def _with_math_backend(backends: Any) -> list[SDPBackend]:
    """A script may allow only attention backends that the CPU lacks, so add a fallback."""
    listed = backends if isinstance(backends, list) else [backends]
    return list(dict.fromkeys([*listed, SDPBackend.MATH]))
