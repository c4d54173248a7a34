"""Lets the user's code treat the reference's parameters as the DTensors that FSDP2 would make.

Programs log `norm.full_tensor()`, assert `placements`, or clip through `to_local()`. The tensors
stay plain and whole, and so does what `to_local()` gives: see `local_shards.py`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _tensor as old_dtensors
from torch.distributed import tensor as dtensors
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves

from shardcheck.oracles.reference.draws import in_forward
from shardcheck.oracles.reference.hollow import HollowUnit
from shardcheck.oracles.reference.local_shards import Lender, LocalShard, own_rows
from shardcheck.parallel.fsdp import Fsdp2Unit
from shardcheck.parallel.parameters import tensor_in
from shardcheck.patching import Function, around, override, returning
from shardcheck.patching.user_code import sees_stand_ins
from shardcheck.patching.user_only import show_to_users, stand_in


class DTensorFacade:
    """Patches `Tensor` and `torch.distributed.tensor`, for the code that `sees_stand_ins`."""

    def __init__(self, units: Mapping[object, HollowUnit]) -> None:
        self._units = units
        self.lender = Lender(lambda tensor: self._mesh_of(tensor) or self._any_mesh())
        # The placement that the facade hands out for each shape of a shard. Placements that
        # contain one of these very objects were read from a plain tensor.
        self._imitations: dict[tuple[int, ...], Shard] = {}
        attributes: dict[str, Callable[[Tensor], Any]] = {
            "full_tensor": returning,
            "redistribute": returning,
            "to_local": lambda tensor: returning(self._local(tensor)),
            "_local_tensor": lambda tensor: self._local(tensor).detach(),
            "device_mesh": lambda tensor: self._require_mesh(tensor).mesh,
            "placements": self._placements,
        }
        for name, get in attributes.items():
            override(Tensor, name, _ForUsers(name, get), is_new=True)
        names = {
            "DTensor": stand_in(DTensor, DTensor, self._is_sharded),
            "distribute_tensor": around(dtensors.distribute_tensor, self._whole_if_imitated),
        }
        names["DTensor"].from_local = around(DTensor.from_local, self._from_local)
        for module in (dtensors, old_dtensors):
            show_to_users(module, names, lambda: None)

    def _sharded(self) -> Iterator[tuple[Tensor, Any]]:
        """The parameters and gradients that FSDP2 would shard, each with its `FSDPMeshInfo`."""
        for unit in self._units.values():
            if isinstance(unit.shell, Fsdp2Unit):
                for parameter in map(tensor_in, unit.slots):
                    yield parameter, unit.shell.core.mesh_info
                    if parameter.grad is not None:
                        yield parameter.grad, unit.shell.core.mesh_info

    def _mesh_of(self, tensor: Tensor) -> Any:
        return next((mesh for other, mesh in self._sharded() if _is_same(tensor, other)), None)

    def _any_mesh(self) -> Any:
        return next((mesh for _, mesh in self._sharded()), None)

    def _is_sharded(self, tensor: object) -> bool:
        # Inside a forward, real FSDP2's parameters are unsharded plain tensors too.
        if not isinstance(tensor, Tensor) or isinstance(tensor, LocalShard) or in_forward():
            return False
        return self._mesh_of(tensor) is not None

    def _require_mesh(self, tensor: Tensor) -> Any:
        if not self._is_sharded(tensor):
            raise AttributeError("without FSDP, this tensor is not a DTensor")
        return self._mesh_of(tensor)

    def _placements(self, tensor: Tensor) -> tuple[Any, ...]:
        mesh = self._require_mesh(tensor)
        shard = self._imitations.setdefault((own_rows(tensor, mesh), *tensor.shape), Shard(0))
        return *[Replicate()] * (mesh.mesh.ndim - 1), shard

    def _local(self, tensor: Tensor) -> Tensor:
        """Any tensor but a parameter may be made from one, as an optimizer's state is."""
        is_ignored = isinstance(tensor, nn.Parameter) and self._mesh_of(tensor) is None
        if is_ignored or isinstance(tensor, LocalShard) or self._any_mesh() is None:
            raise AttributeError("without FSDP, this tensor is not a DTensor")
        return self.lender.lend(tensor)

    def _from_local(self, make: Function, local_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The program hands back what it has made from `to_local()`, or a shard that it has cut."""
        source = self._source_of(args, kwargs)
        if source is not None:
            rows, *shape = source
            is_cut = local_tensor.shape[:1] == (rows,) and rows != shape[0]
            shapes = (other.shape[:1] for other, _ in self._sharded())
            is_whole = not is_cut and local_tensor.shape[:1] in shapes
            is_whole |= local_tensor.shape == kwargs.get("shape")
        else:
            is_whole = self._has_placements_of_fsdp(local_tensor, args, kwargs)
        if is_whole:
            return local_tensor.as_subclass(Tensor)
        return self._whole_if_imitated(make, local_tensor, *args, **kwargs)

    def _has_placements_of_fsdp(self, tensor: Tensor, *arguments: object) -> bool:
        """Whether a tensor of a parameter's shape is given FSDP's own mesh and `Shard(0)`."""
        given = tree_leaves(arguments)
        meshes = (mesh.mesh for other, mesh in self._sharded() if other.shape == tensor.shape)
        has_mesh = any(leaf is mesh for mesh in meshes for leaf in given)
        shards_rows = any(isinstance(leaf, Shard) and leaf.dim == 0 for leaf in given)
        return has_mesh and shards_rows and not in_forward()

    def _source_of(self, *arguments: object) -> tuple[int, ...] | None:
        """This rank's rows and the shape of the tensor whose placements are in `arguments`."""
        given = set(map(id, tree_leaves(arguments)))
        return next((key for key, shard in self._imitations.items() if id(shard) in given), None)

    def _whole_if_imitated(self, make: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Makes a plain tensor in place of a DTensor that copies its placements from the facade."""
        made = make(*args, **kwargs)
        if self._source_of(args, kwargs):
            return made.full_tensor().detach().requires_grad_(made.requires_grad)
        return made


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


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    return tensor is other or (
        torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]
        and (tensor.shape, tensor.storage_offset()) == (other.shape, other.storage_offset())
    )
