"""A model's modules and parameters as one rank holds them, whatever has wrapped the model."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.data.topology import Region

Slot = tuple[nn.Module, str]
"""A module and the name of its parameter or buffer. A tied parameter has several slots."""

# Where FSDP1, `checkpoint_wrapper` and `torch.compile` keep the module that they wrap.
_WRAPPED_ATTRIBUTES = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})


class LocalParameter:
    """A parameter as this rank holds it. The base class serves those that FSDP does not manage."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots

    @property
    def handle(self) -> Tensor:
        """The tensor that an optimizer must hold in order to train this parameter."""
        return tensor_in(self.slots[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The unsharded shape."""
        return tuple(self.handle.shape)

    @property
    def region(self) -> Region:
        """The part of the unsharded parameter that `weight` and `gradient` cover."""
        return region_of(self.handle)

    def weight(self) -> Tensor:
        return local_part(self.handle)

    def gradient(self) -> Tensor | None:
        handle = self.handle
        gradient = handle.grad
        if isinstance(gradient, DTensor) and isinstance(handle, DTensor):
            gradient = _placed_like(handle, gradient)
        return None if gradient is None else local_part(gradient)

    def part_of(self, tensor: Tensor) -> Tensor | None:
        """This parameter's `region` of a tensor that is laid out like `handle`, or else None."""
        local, weight = local_part(tensor), self.weight()
        return local if local.shape == weight.shape else None


def region_of(tensor: Tensor) -> Region:
    if not isinstance(tensor, DTensor):
        return Region((0,) * tensor.ndim, tuple(tensor.shape))
    return _region_under(tensor._spec)


@functools.cache
def _region_under(spec: DTensorSpec) -> Region:
    size, start = compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)
    return Region(tuple(start), tuple(size))


def _placed_like(weight: DTensor, gradient: DTensor) -> DTensor:
    """Without FSDP, a DTensor's gradient may stay partial or whole until the optimizer uses it.

    Summing a partial one is a collective, so all ranks must ask for the same gradients in turn.
    """
    if gradient.placements == weight.placements:
        return gradient
    with torch.no_grad(), _disable_current_modes():
        placed = gradient.redistribute(placements=weight.placements)
        placed._local_tensor = placed._local_tensor.clone()  # It waits for the collective.
        return placed


def module_paths(root: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules` with duplicates, but a wrapper shares the path of what it wraps."""
    yield path, root
    is_ddp = isinstance(root, nn.parallel.DistributedDataParallel)
    for name, child in root._modules.items():
        if child is not None:
            is_wrapped = is_ddp or name in _WRAPPED_ATTRIBUTES
            yield from module_paths(child, path if is_wrapped else join_path(path, name))


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's own module, inside whatever wrappers share its path."""
    return [inner for path, inner in module_paths(module) if not path][-1]


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def class_name(module: nn.Module) -> str:
    """The name of a module's class before FSDP2 replaced it."""
    bases = type(module).__bases__
    return (bases[-1] if bases[0] is FSDPModule else type(module)).__name__


def parameter_slots(module: nn.Module) -> list[Slot]:
    return [
        (module, name)
        for name, tensor in module._parameters.items()
        if tensor is not None and not isinstance(tensor, FlatParameter | nn.UninitializedParameter)
    ]


def slots_under(root: nn.Module) -> Iterator[Slot]:
    for module in root.modules():
        yield from parameter_slots(module)


def buffers_of(modules: Iterable[nn.Module]) -> Iterator[tuple[Slot, Tensor]]:
    for module in modules:
        for name, buffer in module.named_buffers(recurse=False):
            yield (module, name), buffer


def tensor_in(slot: Slot) -> Tensor:
    tensor: Tensor = getattr(*slot)
    return tensor


def put_in(slot: Slot, tensor: nn.Parameter) -> None:
    """Like `setattr`, without running registration hooks."""
    module, name = slot
    module._parameters[name] = tensor


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def local_part(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
