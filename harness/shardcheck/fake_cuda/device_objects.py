"""Makes `torch.device("cuda", 1)` a CPU device that still tells its maker "cuda" and 1.

A real CUDA device would reach libraries and native code, which would act on it. So the object is
the CPU's, and only its `type` and `index` answer otherwise, to code that sees the stand-ins.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from shardcheck.fake_cuda.cuda_module import current_gpu
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.patching import override, override_builtin, when_imported
from shardcheck.patching.user_code import sees_stand_ins
from shardcheck.patching.user_only import show_to_users, stand_in

_Device, _Generator = torch.device, torch.Generator
_real_type, _real_index = (vars(_Device)[name].__get__ for name in ("type", "index"))
_asked_for: dict[int, torch.device] = {}
"""By the id of each CPU device that `_on_cpu` has made, the device that the program named."""


class _CpuAndCuda(str):
    """The type of a tensor's device. The CPU is both host and GPU here, so it equals either."""

    def __eq__(self, other: object) -> bool:
        return other == "cpu" or (other == "cuda" and sees_stand_ins(sys._getframe(1)))

    def __ne__(self, other: object) -> bool:
        return other != "cpu" and not (other == "cuda" and sees_stand_ins(sys._getframe(1)))

    __hash__ = str.__hash__

    def __reduce_ex__(self, protocol: object) -> tuple[type[str], tuple[str]]:
        return str, ("cpu",)


def _save_as_text(yaml: Any) -> None:
    for dumper in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
        dumper.add_representer(_CpuAndCuda, lambda self, _: self.represent_str("cpu"))


def show_cuda_devices(place: DeviceMap) -> None:
    """Patches `torch.device`, `torch.Generator` and `Tensor.is_cuda`."""

    def make_device(type: Any = None, index: Any = None, *, device: Any = None) -> torch.device:
        type = device if type is None else type
        if isinstance(type, int):
            type, index = "cuda", type
        asked = _Device(type) if index is None else _Device(type, index)
        if isinstance(type, _CpuAndCuda | _Device) and _real_type(asked) == "cpu":
            return type if isinstance(type, _Device) else _Device("cpu")
        return _on_cpu(asked) if _real_type(place(asked)) == "cpu" else asked

    def device_type(device: torch.device) -> Any:
        real = _real_type(device)
        if real != "cpu" or not (place.is_used and sees_stand_ins(sys._getframe(1))):
            return real
        asked = _asked_for.get(id(device))
        return _CpuAndCuda("cpu") if asked is None else _real_type(asked)

    def device_index(device: torch.device) -> Any:
        if _real_type(device) != "cpu" or not (place.is_used and sees_stand_ins(sys._getframe(1))):
            return _real_index(device)
        asked = _asked_for.get(id(device))
        return current_gpu() if asked is None else _real_index(asked)

    def device_module(device: Any = None) -> Any:
        return torch.get_device_module(_asked_for.get(id(device), device or "cuda"))

    names = {
        "device": stand_in(_Device, make_device),
        "Generator": stand_in(_Generator, lambda device="cpu": _Generator(place(device))),
        "get_device_module": device_module,
    }
    show_to_users(torch, names, lambda: None)
    override_builtin(_Device, "type", property(device_type))
    override_builtin(_Device, "index", property(device_index))
    override(Tensor, "is_cuda", property(_is_cuda))
    # A script may put a device's type in a checkpoint or a config.
    torch.serialization.add_safe_globals([str])
    when_imported("yaml", _save_as_text)


def stands_for_gpu(device: object) -> bool:
    """Whether this is a CPU device that a program got by asking for a GPU."""
    return id(device) in _asked_for


@functools.cache
def _on_cpu(asked: torch.device) -> torch.device:
    """The cache keeps each device alive, so that its id stays its own."""
    device = _Device("cpu")
    _asked_for[id(device)] = asked
    return device


def _is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cpu and sees_stand_ins(sys._getframe(1))
