"""What can be read of a tensor that was found in the program, and may be of any kind."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from shardcheck.data.topology import Region
from shardcheck.parallel.parameters import local_part


def has_values(tensor: Tensor) -> bool:
    """Whether it is dense and in memory. Reading what FSDP has freed would kill the process."""
    with torch._C.DisableTorchFunction():
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
        if local.layout != torch.strided or local.is_nested or local.is_quantized or local.is_meta:
            return False
        return torch._C._has_storage(local) and bool(
            local.numel() and local.untyped_storage().size()
        )


def local_copy(tensor: Tensor) -> Tensor:
    """Once NumPy has seen a storage, it cannot be resized, as FSDP and observers need to."""
    return local_part(tensor).clone()


def region_of(tensor: Tensor) -> Region | None:
    """The part that this rank holds of a DTensor. None for any other tensor."""
    if not isinstance(tensor, DTensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    size, start = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    return Region(tuple(start), tuple(size))
