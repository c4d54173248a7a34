"""Lets the user's code treat the reference's parameters as the DTensors that FSDP2 would make.

Programs log `norm.full_tensor()`, assert `placements`, or clip through `to_local()`. The tensors
stay plain and whole: a local shard is a view, and `share_local_changes` later copies what each
rank wrote to its view to the other ranks.

An installed framework gets the whole tensor as its local shard. So its optimizer state, which the
facade knows nothing of, fits, and an update that takes a shard for the whole differs from FSDP's.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _tensor as old_dtensors
from torch.distributed import tensor as dtensors
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves

from shardcheck.launch.groups import cpu_group
from shardcheck.oracles.reference.hollow import HollowUnit
from shardcheck.parallel.fsdp import Fsdp2Unit
from shardcheck.parallel.parameters import tensor_in
from shardcheck.patching import Function, around, override, returning
from shardcheck.patching.user_code import module_of, runs_users_code, sees_stand_ins, stack
from shardcheck.patching.user_only import show_to_users, stand_in

_SHARD = Shard(0)
"""Placements that contain this very object were read from a plain tensor, through the facade."""


class DTensorFacade:
    """Patches `Tensor` and `torch.distributed.tensor`, for the code that `sees_stand_ins`."""

    def __init__(self, units: Mapping[object, HollowUnit]) -> None:
        self._units = units
        self._has_lent_shards = False
        attributes: dict[str, Callable[[Tensor], Any]] = {
            "full_tensor": returning,
            "to_local": lambda tensor: returning(self._lend(tensor)),
            "_local_tensor": lambda tensor: self._lend(tensor.detach()),
            "device_mesh": lambda tensor: self._require_mesh(tensor).mesh,
            "placements": self._placements,
        }
        for name, get in attributes.items():
            override(Tensor, name, _ForUsers(name, get), is_new=True)
        names = {
            "DTensor": stand_in(DTensor, DTensor, self._is_sharded),
            "distribute_tensor": around(dtensors.distribute_tensor, _whole_if_imitated),
        }
        names["DTensor"].from_local = around(DTensor.from_local, self._from_local)
        for module in (dtensors, old_dtensors):
            show_to_users(module, names, lambda: None)

    def share_local_changes(self) -> None:
        """Make each tensor the concatenation of the ranks' shards. Every rank must call this."""
        sharded = list(self._sharded())
        if not sharded:
            return
        has_lent = torch.tensor(int(self._has_lent_shards), device="cpu")
        dist.all_reduce(has_lent, group=cpu_group())
        if not has_lent:
            return
        for tensor, mesh in sharded:
            whole = torch.zeros_like(tensor, device=mesh.mesh.device_type)
            _shard(whole, mesh).copy_(_shard(tensor.data, mesh))
            dist.all_reduce(whole, group=mesh.shard_process_group)
            tensor.data.copy_(whole)

    def _sharded(self) -> Iterator[tuple[Tensor, Any]]:
        """The parameters and gradients that FSDP2 would shard, each with its `FSDPMeshInfo`."""
        for unit in self._units.values():
            if isinstance(unit.shell, Fsdp2Unit):
                for parameter in map(tensor_in, unit.slots):
                    yield parameter, unit.shell.core.mesh_info
                    if parameter.grad is not None:
                        yield parameter.grad, unit.shell.core.mesh_info

    def _mesh_of(self, tensor: object) -> Any:
        if not isinstance(tensor, Tensor) or _is_in_forward():
            return None
        return next((mesh for other, mesh in self._sharded() if _is_same(tensor, other)), None)

    def _is_sharded(self, tensor: object) -> bool:
        return self._mesh_of(tensor) is not None

    def _require_mesh(self, tensor: Tensor) -> Any:
        if (mesh := self._mesh_of(tensor)) is None:
            raise AttributeError("without FSDP, this tensor is not a DTensor")
        return mesh

    def _placements(self, tensor: Tensor) -> tuple[Any, ...]:
        replicated = [Replicate()] * (self._require_mesh(tensor).mesh.ndim - 1)
        return *replicated, _SHARD

    def _lend(self, tensor: Tensor) -> Tensor:
        """Gives the user's code this rank's shard as a view, to which that code may write."""
        if not _is_asked_by_user():
            return tensor
        mesh = self._require_mesh(tensor)
        self._has_lent_shards = True
        return _shard(tensor, mesh)

    def _from_local(self, make: Function, local_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A framework may hand back what `_lend` gave it, or a shard that it has cut itself."""
        is_whole = any(local_tensor.shape == other.shape for other, _ in self._sharded())
        if is_whole and _is_imitated(args, kwargs) and not _is_asked_by_user():
            return local_tensor
        return _whole_if_imitated(make, local_tensor, *args, **kwargs)


class _ForUsers:
    """An attribute of tensors that libraries do not see, and that a subclass can override."""

    def __init__(self, name: str, get: Callable[[Tensor], Any]) -> None:
        self._name, self._get = name, get

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if tensor is None:
            return self
        if not sees_stand_ins(sys._getframe(1)):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return self._get(tensor)


def _shard(tensor: Tensor, mesh: Any) -> Tensor:
    """The rows that FSDP2 would give this rank."""
    rows = math.ceil(len(tensor) / mesh.shard_mesh_size)
    return tensor[mesh.shard_mesh_rank * rows :][:rows]


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    return tensor is other or (
        torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]
        and (tensor.shape, tensor.storage_offset()) == (other.shape, other.storage_offset())
    )


def _is_in_forward() -> bool:
    """Inside a forward, real FSDP2's parameters are unsharded plain tensors too."""
    return any(frame.f_code.co_name == "_call_impl" for frame in stack())


def _is_asked_by_user() -> bool:
    """Whether the code that has called the facade is the user's own, and not a framework's."""
    callers = (frame for frame in stack() if not module_of(frame).startswith("shardcheck."))
    return runs_users_code(next(callers))


def _is_imitated(*arguments: object) -> bool:
    return any(leaf is _SHARD for leaf in tree_leaves(arguments))


def _whole_if_imitated(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a plain tensor in place of a DTensor that copies its placements from the facade."""
    made = make(*args, **kwargs)
    if _is_imitated(args, kwargs):
        return made.full_tensor().detach().requires_grad_(made.requires_grad)
    return made
