"""Lets a program that was written for CUDA run in a rank that has only a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from shardcheck.fake_cuda.cuda_module import show_gpus
from shardcheck.fake_cuda.device_objects import show_cuda_devices
from shardcheck.fake_cuda.devices import DeviceMap, move_to_cpu
from shardcheck.patching import Function, converting, patch, returning
from shardcheck.patching.user_only import show_to_users


def imitate_cuda(place: DeviceMap, gpu_name: str | None = None) -> None:
    """Shows the program one GPU for each rank. This cannot be undone in this process."""
    move_to_cpu(place)
    show_gpus(gpu_name, place.use)
    show_cuda_devices(place)
    patch(Tensor, "record_stream", returning(None))
    _patch_mixed_precision(place)
    patch(torch.nn.attention, "sdpa_kernel", converting(0, "backends", _with_cpu_backends))
    # `fork_rng` would save and restore the RNG state of each GPU that it is given.
    patch(torch.random, "fork_rng", converting(0, "devices", returning([])))


def _patch_mixed_precision(place: DeviceMap) -> None:
    def autocast(
        init: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # Libraries enter `autocast("cuda", enabled=False)` on any device. That must not call
        # `place.use`, which makes the report say that the script asks for CUDA.
        is_on = kwargs.get("enabled", args[0] if args else True)
        if device_type == "cuda":
            device_type = place.device_type(device_type) if is_on else place.device.type
            dtype = dtype or torch.float16
        init(self, device_type, dtype, *args, **kwargs)

    def scaler(init: Function, self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        init(self, place.device_type(device), *args, **kwargs)

    patch(torch.autocast, "__init__", autocast)
    # `nn.Transformer` avoids its fused evaluation under CUDA's autocast, but not under the CPU's.
    patch(torch.backends.mha, "get_fastpath_enabled", _unless_under_autocast)
    patch(torch.amp.GradScaler, "__init__", scaler)
    for name in ("group_norm", "layer_norm"):
        patch(torch.nn.functional, name, _in_float32_under_autocast)
    for name in ("custom_bwd", "custom_fwd"):
        patch(torch.amp, name, converting(-1, "device_type", returning("cpu")))
    state = {
        "get_autocast_dtype": lambda device_type: torch.get_autocast_dtype("cpu"),
        "get_autocast_gpu_dtype": lambda: torch.get_autocast_dtype("cpu"),
        "is_autocast_enabled": lambda device_type="cuda": torch.is_autocast_enabled("cpu"),
    }
    show_to_users(torch, state, lambda: None)


def _unless_under_autocast(is_enabled: Function) -> bool:
    return bool(is_enabled()) and not torch.is_autocast_enabled("cpu")


def _in_float32_under_autocast(function: Function, *args: Any, **kwargs: Any) -> Any:
    """CUDA's autocast runs norms in fp32. The CPU's does not, and a norm refuses mixed dtypes."""
    if not torch.is_autocast_enabled("cpu"):
        return function(*args, **kwargs)

    def upcast(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) else value

    return function(*map(upcast, args), **{key: upcast(value) for key, value in kwargs.items()})


def _with_cpu_backends(backends: Any) -> list[SDPBackend]:
    """A script may allow only attention backends that the CPU lacks, so add those that it has."""
    listed = backends if isinstance(backends, list) else [backends]
    # Context parallelism needs a fused kernel.
    fused = [SDPBackend.FLASH_ATTENTION] if set(listed) - {SDPBackend.MATH} else []
    return list(dict.fromkeys([*listed, *fused, SDPBackend.MATH]))
