"""What can be read of a tensor that was found in the program, and may be of any kind."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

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
