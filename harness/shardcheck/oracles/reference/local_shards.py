"""What `to_local()` gives in the reference: the whole tensor, on every rank.

So code that takes a shard for the whole tensor is right in the reference and wrong under FSDP, and
the comparison shows it. Elementwise code is right in both. For sums, see [Note: Sums over shards].
"""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.patching.user_code import current_user_line

# Beside the operators that torch tags as pointwise.
_ELEMENTWISE = frozenset({"allclose", "copy", "equal", "setitem", "masked_fill", "where"})
_INDEXING = frozenset({"getitem", "setitem", "narrow", "select", "index_fill", "index_copy"})
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


@dataclass
class Lender:
    mesh_of: Callable[[Tensor], Any]
    """Finds the `FSDPMeshInfo` of a tensor."""
    indexed: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    """For each storage, the line that picked rows of it, by their position in a shard."""

    def lend(self, tensor: Tensor) -> Tensor:
        local = (tensor if torch.is_grad_enabled() else tensor.detach()).as_subclass(LocalShard)
        local.lender = self
        return local


class LocalShard(Tensor):
    """An alias of a whole tensor, which can be combined with shards that the program has cut."""

    lender: Lender

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operator = name.strip("_").removeprefix("foreach_")
        first = args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if operator in _INDEXING and isinstance(first, cls) and _picks_rows(args):
                first.lender.indexed[first.untyped_storage()] = current_user_line()
            elif _is_elementwise(operator):
                is_in_place = name.endswith("_") and not name.endswith("__")
                args = _with_whole_operands(args, is_in_place)
            result = func(*args, **(kwargs or {}))
            return first.lender.lend(result) if func in _ALIASES and first is not None else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.as_subclass(Tensor).detach(), memo)


def own_rows(tensor: Tensor, mesh: Any) -> int:
    """How many rows FSDP2 would give this rank."""
    most = math.ceil(len(tensor) / mesh.shard_mesh_size)
    return len(range(len(tensor))[mesh.shard_mesh_rank * most :][:most])


def _picks_rows(args: Any) -> bool:
    index = args[1] if len(args) > 1 else None
    index = index[0] if isinstance(index, tuple) and index else index
    if isinstance(index, Tensor):
        return index.dtype != torch.bool
    return not (index is None or index is ... or (type(index) is slice and index == slice(None)))


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    tags = (tag for overload in overloads for tag in getattr(packet, overload).tags)
    return name in _ELEMENTWISE or torch.Tag.pointwise in tags


def _with_whole_operands(args: Any, is_in_place: bool) -> list[Any]:
    if lists := [each for each in args if isinstance(each, list | tuple)]:
        if not isinstance(args[0], list | tuple):
            return list(args)
        # A foreach operator: the tensors at each index are the operands of one operation.
        rows = [_with_whole_operands(row, is_in_place) for row in zip(*lists, strict=True)]
        columns = map(list, zip(*rows, strict=True))
        return [next(columns) if isinstance(each, list | tuple) else each for each in args]
    local = next((each for each in args if isinstance(each, LocalShard)), None)
    if local is None:
        return list(args)
    return [_whole(each, local, is_in_place and not at) for at, each in enumerate(args)]


def _whole(operand: Any, local: LocalShard, is_written: bool) -> Any:
    """The tensor that `operand` is this rank's rows of, if it is; as for `full.chunk(n)[rank]`."""
    if type(operand) not in (Tensor, torch.nn.Parameter) or operand.ndim != local.ndim:
        return operand
    if operand.shape[:1] == local.shape[:1]:
        return operand
    mesh = local.lender.mesh_of(local)
    if len(operand) not in (0, own_rows(local, mesh)):
        return operand
    base = operand._base
    if base is not None and (base.shape, base.stride()) == (local.shape, operand.stride()):
        return base
    if is_written:
        return operand
    if not len(operand) and (own_rows(local, mesh) or len(local) == 1):
        return local  # The first rank has every row, and the reference goes on with its result.
    parts: list[Any] = [None] * mesh.shard_mesh_size
    dist.all_gather_object(parts, operand.detach().to("cpu", copy=True), mesh.shard_process_group)
    return torch.cat(parts).to(operand.device)
