"""Tensors as NumPy arrays on the host, where small reductions cost far less than in torch."""

import math
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardcheck.data.trace import Sample
from shardcheck.parallel.parameters import LocalParameter

Array = NDArray[Any]
Item = TypeVar("Item")

_SAMPLED_ELEMENTS = 16
_BUCKET_ELEMENTS = 1 << 23
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_array(tensor: Tensor) -> Array:
    """Exactly the tensor's values, sharing its memory where possible. 16 bits widen to fp32."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    if not tensor.numel():
        # `numpy` forbids resizing the storage, which a quantisation observer does on first use.
        tensor = tensor.clone()
    # Without `.cpu()`, `numpy(force=True)` would hold the GIL while it waits for the GPU, which
    # stops the thread that sends heartbeats to the watchdog.
    return tensor.contiguous().cpu().numpy(force=True)


def is_packed(parameter: LocalParameter) -> bool:
    """Whether the parameter holds quantised bytes, whatever its dtype says.

    FSDP replaces the tensor and drops its attributes. So a layer that is to work under FSDP keeps
    the state of its quantisation itself, as those of bitsandbytes do.
    """
    module, name = parameter.slots[0]
    return name == "weight" and "quant_state" in vars(module)


def comparable(parameter: LocalParameter, tensor: Tensor | None = None) -> Tensor:
    """A view of the parameter's weight, or of `tensor` in its place, that can be compared.

    QLoRA stores packed bytes in a float tensor, where many of them would read as NaN. They are
    viewed as integers.
    """
    tensor = parameter.weight() if tensor is None else tensor
    if is_packed(parameter) and tensor.is_floating_point():
        return tensor.detach().view(_INTEGERS[tensor.itemsize])
    return tensor


def assign(tensor: Tensor, values: Array) -> None:
    # Through `.data`, so that a graph which has saved the tensor stays valid.
    tensor.data.copy_(torch.from_numpy(values).reshape(tensor.shape))


def dot(left: Array, right: Array) -> float:
    if np.iscomplexobj(left):
        return float(np.vdot(left, right).real)
    return float(np.einsum("i,i", left.ravel(), right.ravel(), dtype=np.float64))


def norm(values: Array) -> float:
    return math.sqrt(dot(values, values))


def digest(values: Array, seed: int = 0) -> int:
    return zlib.crc32(values.ravel().view(np.uint8).data, seed)


def sample(values: Array, region: Hashable = None) -> Sample:
    spaced = values.ravel()[:: math.ceil(values.size / _SAMPLED_ELEMENTS) or 1]
    return Sample(region, digest(values), norm(values), spaced.real.astype(np.float64).tobytes())


def bucketed(items: Iterable[Item], numel: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Groups tensors for collectives: few calls for a tiny model, no full copy of a large one."""
    bucket: list[Item] = []
    total = 0
    for item in items:
        if bucket and total + numel(item) > _BUCKET_ELEMENTS:
            yield bucket
            bucket, total = [], 0
        bucket.append(item)
        total += numel(item)
    if bucket:
        yield bucket
