"""SDPA on DTensors, for which torch has sharding rules only with its CUDA kernels.

Attention is local to a rank if its inputs are replicated, or sharded by batch or head. Under
`context_parallel` they are sharded by position, and torch's own ring runs with the CPU's kernel.
"""

import inspect
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardcheck.errors import NeedsGpu
from shardcheck.patching import override_kernel, register_patch

_aten = torch.ops.aten
_FLASH = _aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_MATH = _aten._scaled_dot_product_attention_math
_BATCH, _HEAD, _POSITION = range(3)


def attend_on_dtensors() -> None:
    dispatcher: Any = DTensor._op_dispatcher
    register_patch(dispatcher, "_custom_op_handlers")
    dispatcher._custom_op_handlers.update({_FLASH: _flash, _FLASH_BACKWARD: _flash})
    override_kernel(_MATH, "AutogradCPU", _math)


@torch.no_grad()
def _flash(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[DTensor, ...]:
    """DTensor's handler for the fused kernel and its backward."""
    given = _by_name(op, args, kwargs)
    # Otherwise `redistribute` calls `detach_` here, for which torch 2.8 has no sharding rule.
    given |= {name: each.detach() for name, each in given.items() if isinstance(each, DTensor)}
    mesh = _mesh_of(given)
    if ring := _ring_for(given):
        placements = given["query"].placements
        results = _around_the_ring(ring, op, mesh, _local_arguments(given, placements))
    else:
        placements = _local_placements(given)
        results = op(**_local_arguments(given, placements))
    return tuple(DTensor.from_local(each, mesh, placements) for each in results)


def _math(*args: Any, **kwargs: Any) -> Any:
    """The CPU falls back on this for what CUDA's fused kernels have, such as dropout."""
    if not isinstance(args[0], DTensor) or args[0].ndim != 4:
        return _MATH.default._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    given = _by_name(_MATH.default, args, kwargs)
    if _ring_for(given):
        raise NeedsGpu(
            "Context parallelism needs a fused attention kernel, and the CPU's has no dropout, "
            "no learned bias and no values of another width than the keys."
        )
    mesh, placements = _mesh_of(given), _local_placements(given)
    results = _MATH(**_local_arguments(given, placements))
    return tuple(DTensor.from_local(each, mesh, placements) for each in results)


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def _mesh_of(given: dict[str, Any]) -> Any:
    """Also turns plain tensors among the arguments into DTensors, where torch would."""
    mesh = next(each for each in given.values() if isinstance(each, DTensor)).device_mesh
    for name, value in given.items():
        if isinstance(value, Tensor) and not isinstance(value, DTensor):
            if not DTensor._op_dispatcher._allow_implicit_replication:
                raise RuntimeError(f"Attention got DTensors, and a plain tensor as its {name}.")
            given[name] = DTensor.from_local(value, mesh)
    return mesh


def _local_placements(given: dict[str, Any]) -> list[Placement]:
    """The query's placements where they keep attention local, and otherwise `Replicate`."""
    query, key = given["query"], given["key"]
    parts = {_BATCH: 1, _HEAD: 1}
    placements: list[Placement] = []
    for placement, ranks in zip(query.placements, query.device_mesh.shape, strict=True):
        dim = placement.dim if type(placement) is Shard else None
        # With grouped queries, it is the keys that have fewer heads.
        if dim in parts and key.size(dim) % (parts[dim] * ranks) == 0:
            parts[dim] *= ranks
            placements.append(placement)
        else:
            placements.append(Replicate())
    return placements


def _local_arguments(given: dict[str, Any], placements: Sequence[Placement]) -> dict[str, Any]:
    local = dict(given)
    for name, value in given.items():
        if name == "attn_mask" and value is not None:
            local[name] = _local_mask(value, placements)
        elif isinstance(value, DTensor):
            local[name] = value.redistribute(placements=placements).to_local()
    return local


def _local_mask(mask: DTensor, placements: Sequence[Placement]) -> Tensor:
    """A mask stays whole along a dimension in which it is broadcast."""
    whole: Any = mask[(None,) * (4 - mask.ndim)]
    own, of_gradient = list(placements), list(placements)
    for index, placement in enumerate(placements):
        if isinstance(placement, Shard) and whole.size(placement.dim) == 1:
            own[index], of_gradient[index] = Replicate(), Partial()
    local: Tensor = whole.redistribute(placements=own).to_local(grad_placements=of_gradient)
    return local


def _ring_for(given: dict[str, Any]) -> ModuleType | None:
    """torch's module for ring attention, if context parallelism is on and shards this query."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    for_cuda = handlers.get(_aten._scaled_dot_product_flash_attention.default)
    if for_cuda and Shard(_POSITION) in given["query"].placements:
        return sys.modules[for_cuda.__module__]
    return None


def _around_the_ring(ring: Any, op: Any, mesh: Any, local: dict[str, Any]) -> list[Tensor]:
    if local.pop("attn_mask", None) is not None:
        raise NotImplementedError("torch's context parallelism takes no attention mask.")
    local.setdefault("is_causal", False)
    if op is _FLASH:
        template = ring._templated_ring_attention
    else:
        template = ring._templated_ring_attention_backward
        local["grad_out_name"] = "grad_out"
    # Older versions of torch take the mesh in place of its group.
    ranks = mesh if "mesh" in inspect.signature(template).parameters else mesh.get_group()
    return [each.contiguous() for each in template(ranks, _POSITION, op, **local)]
