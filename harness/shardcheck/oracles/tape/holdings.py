"""Describes the parameters and the optimizers of one rank, for its tape."""

import functools
import io
import sys
import types
from typing import Any

import cloudpickle
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.optim import Optimizer

from shardcheck.data.topology import Region
from shardcheck.oracles.tape.graph import CannotFollow, Held, OptimizerCall
from shardcheck.parallel.fsdp import Fsdp1Unit
from shardcheck.parallel.parameters import LocalParameter
from shardcheck.patching.user_code import is_users
from shardcheck.record.arrays import as_array, comparable, digest
from shardcheck.record.inventory import Inventory


def describe_parameters(inventory: Inventory, names: list[str]) -> dict[str, Held]:
    groups = _data_parallel_groups(inventory)
    described = {}
    for name in names:
        parameter, unit = inventory.parameters[name], inventory.owners.get(name)
        ranks = groups.get(parameter.handle)
        if isinstance(parameter.handle, DTensor):
            ranks = _ranks_of(parameter.handle.device_mesh)
        elif isinstance(unit, Fsdp1Unit):
            ranks = tuple(dist.get_process_group_ranks(unit.core.process_group))
        values = as_array(comparable(parameter)).ravel()
        is_uniform = bool((values == values[:1]).all())
        is_shard = unit is not None and unit.settings.shards > 1
        described[name] = Held(
            parameter.shape, parameter.region, digest(values), is_uniform, ranks, is_shard
        )
    return described


def _data_parallel_groups(inventory: Inventory) -> dict[Tensor, tuple[int, ...]]:
    groups: dict[Tensor, tuple[int, ...]] = {}
    for module in inventory.paths:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            ranks = tuple(dist.get_process_group_ranks(module.process_group))
            groups.update(dict.fromkeys(module._module_parameters, ranks))
    return groups


@functools.cache
def _ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def gradient_parts(parameter: LocalParameter) -> tuple[Region, tuple[int, ...]] | None:
    """See `Held.parts`. Without FSDP, DTensor leaves it to the optimizer to redistribute."""
    weight, gradient = parameter.handle, parameter.handle.grad
    if not (isinstance(weight, DTensor) and isinstance(gradient, DTensor)):
        return None
    if weight.placements == gradient.placements:
        return None
    mesh = gradient.device_mesh
    index: list[int | slice] = list(mesh.get_coordinate() or ())
    for axis, placement in enumerate(gradient.placements):
        if isinstance(placement, Partial) and placement.reduce_op != "sum":
            raise CannotFollow(f"a gradient has the placement {placement}")
        if not placement.is_replicate():
            index[axis] = slice(None)
    size, start = compute_local_shape_and_global_offset(gradient.shape, mesh, gradient.placements)
    return Region(tuple(start), tuple(size)), tuple(mesh.mesh[tuple(index)].flatten().tolist())


def tensor_mesh(inventory: Inventory) -> frozenset[int]:
    """The ranks of the meshes that have a dimension which is not FSDP's."""
    ranks: set[int] = set()
    spans = {unit: unit.settings.shards * unit.settings.replicas for unit in inventory.units}
    for name, parameter in inventory.parameters.items():
        span = spans[inventory.owners[name]] if name in inventory.owners else 1
        if isinstance(parameter.handle, DTensor) and parameter.handle.device_mesh.size() > span:
            ranks.update(_ranks_of(parameter.handle.device_mesh))
    return frozenset(ranks)


def is_plain_fsdp(inventory: Inventory) -> bool:
    """Whether FSDP alone shards the model, over all ranks. The reference then checks each step."""
    spans = {unit.settings.shards * unit.settings.replicas for unit in inventory.units}
    return spans == {dist.get_world_size()}


def describe_optimizer(optimizer: Optimizer, inventory: Inventory) -> OptimizerCall:
    names: dict[Tensor, list[str]] = {}  # A flat parameter has several FQNs.
    for name, parameter in inventory.held_by(optimizer).items():
        names.setdefault(parameter.handle, []).append(name)
    groups = []
    for group in optimizer.param_groups:
        settings = {key: _plain(value) for key, value in group.items() if key != "params"}
        groups.append(
            (settings, [name for each in group["params"] for name in names.get(each, ())])
        )
    attributes = {
        key: value
        for key, value in vars(optimizer).items()
        if key not in ("state", "param_groups", "step") and not key.startswith("_optimizer_")
    }
    pickled = _pickled((type(optimizer), attributes, [settings for settings, _ in groups]))
    held = [held for _, held in groups]
    return OptimizerCall(type(optimizer).__name__, pickled, held, any(optimizer.state.values()))


def _plain(value: object) -> object:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _pickled(value: object) -> bytes | None:
    file = io.BytesIO()
    pickler = _OptimizerPickler(file)
    try:
        pickler.dump(value)
    except Exception:  # A user's class may refer to anything.
        return None
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _OptimizerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Carries the user's code by value, since importing it would run it again."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: set[types.ModuleType] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module) or (isinstance(obj, Tensor) and obj.requires_grad):
            raise TypeError("the optimizer refers to the model")
        if isinstance(obj, types.FunctionType) and hasattr(obj, "hooked"):
            # `Optimizer` wraps `step` in a function that refers to every global hook.
            return _same, (vars(obj)["__wrapped__"],)
        if isinstance(obj, types.FunctionType | type | types.ModuleType):
            module = obj if isinstance(obj, types.ModuleType) else sys.modules.get(obj.__module__)
            if module and is_users(getattr(module, "__file__", None) or "<built-in>"):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.add(module)
        return super().reducer_override(obj)


def _same(value: object) -> object:
    return value
