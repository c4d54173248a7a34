"""Tells which of a script's tensors would be on the GPU before training starts.

A dry run has only the CPU, and a script keeps much there that no GPU ever holds: its data, a state
dict, often the unsharded model. So a tensor that is made before the first step counts only once it
is put on the GPU, or if it is computed from one that was.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _device

from shardcheck.fake_cuda.device_objects import stands_for_gpu
from shardcheck.fake_cuda.devices import DeviceMap, patch_factory
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, patch, when_imported
from shardcheck.plan.fake.storage import Storages

_FACTORIES = ("empty", "empty_like", "full", "ones", "rand", "randn", "zeros", "zeros_like")


class Devices:
    """Sets `Block.on_gpu`. Its patches must lie around those of the pretend GPU."""

    def __init__(self, storages: Storages, place: DeviceMap) -> None:
        self._storages, self._place = storages, place

    def follow(self) -> None:
        patch(Tensor, "to", self._tensor_to)
        patch(Tensor, "cuda", lambda real, *args, **kwargs: self._moved(real(*args, **kwargs)))
        patch(Tensor, "cpu", lambda real, *args, **kwargs: self._on_host(real(*args, **kwargs)))
        for name in ("to", "to_empty"):
            patch(nn.Module, name, self._module_to)
        for name in _FACTORIES:
            patch_factory(name, self._make)
        patch(_device.DeviceContext, "__init__", self._enter_default)
        patch(_device.DeviceContext, "__torch_function__", self._make_by_default)
        when_imported("transformers.modeling_utils", self._follow_device_maps)

    def put_on_gpu(self, module: nn.Module) -> None:
        for tensor in _tensors_of(module):
            self._moved(tensor)

    def bytes_on_gpu(self, model: nn.Module) -> int:
        tensors = (each for each in map(local_part, _tensors_of(model)) if not each.is_meta)
        return sum(block.size for block in set(map(self._storages.block, tensors)) if block.on_gpu)

    def _is_gpu(self, device: Any) -> bool:
        # Libraries are not shown the pretend GPU. What they take for it is one object.
        state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
        of_accelerate = state._shared_state.get("device") if state else None
        is_ours = device is self._place.device or device is of_accelerate
        is_mapped = self._place(device) is not device
        return device is not None and (is_ours or is_mapped or stands_for_gpu(device))

    def _moved(self, result: Any) -> Any:
        local = local_part(result) if isinstance(result, Tensor) else None
        # A slice of a data set takes only itself to the GPU, not the storage behind it.
        if local is not None and not local.is_meta and local.layout == torch.strided:
            block = self._storages.block(local)
            if not block.on_gpu and local.nbytes == block.size:
                self._storages.move_to_gpu(local)
        return result

    def _on_host(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return tensor
        if tensor.is_meta or not self._storages.block(tensor).on_gpu:
            return tensor
        copy = tensor.clone()
        block = self._storages.block(copy)
        block.on_gpu, block.foreign = False, True
        return copy

    def _tensor_to(self, real: Function, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result, device = real(tensor, *args, **kwargs), _device_in(args, kwargs)
        if self._is_gpu(device):
            return self._moved(result)
        return self._on_host(result) if isinstance(device, str) and device == "cpu" else result

    def _module_to(self, real: Function, /, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = real(module, *args, **kwargs)
        if self._is_gpu(_device_in(args, kwargs)):
            self.put_on_gpu(module)
        return result

    def _make(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_on_gpu = self._is_gpu(kwargs.get("device"))
        result = real(*args, **kwargs)
        return self._moved(result) if is_on_gpu else result

    def _enter_default(self, real: Function, context: Any, device: Any) -> None:
        real(context, device)
        context.is_on_gpu = self._is_gpu(device)

    def _make_by_default(
        self,
        real: Function,
        context: Any,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        takes_default = func in _device._device_constructors() and not (kwargs or {}).get("device")
        result = real(context, func, types, args, kwargs)
        return self._moved(result) if takes_default and context.is_on_gpu else result

    def _follow_device_maps(self, modeling: Any) -> None:
        def from_pretrained(load: Function, /, *args: Any, **kwargs: Any) -> Any:
            given = kwargs.get("device_map")
            devices = given.values() if isinstance(given, dict) else [given]
            is_on_gpu = any(self._is_gpu(each) or each in ("auto", "balanced") for each in devices)
            loaded = load(*args, **kwargs)
            if is_on_gpu:
                self.put_on_gpu(loaded[0] if isinstance(loaded, tuple) else loaded)
            return loaded

        patch(modeling.PreTrainedModel, "from_pretrained", from_pretrained)


def _device_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kwargs.get("device", args[0] if args else None)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    return [each for each in tensors if not nn.parameter.is_lazy(each)]
