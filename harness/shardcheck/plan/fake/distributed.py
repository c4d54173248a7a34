"""A process group of any size in one process, and DTensor without its slowest part.

DTensor propagates the sharding of an optimizer's `foreach` operators in time quadratic in the
number of tensors: for a 7B model, longer than all the rest of a dry run. Where all operands are
sharded alike, so is the result, and `on_local_shards` applies the operator to the shards.
"""

import inspect
import math
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from shardcheck.launch.groups import join_default_group
from shardcheck.patching import Function, override, patch
from shardcheck.plan.fake.shapes import OpCall
from shardcheck.record.operators import tensors_of

_ELEMENTWISE = re.compile(r"_foreach_(add|addcdiv|addcmul|div|lerp|maximum|mul|neg|sqrt|sub)_?")


def join_fake_group(world_size: int) -> None:
    """Makes this process rank 0, which holds the largest shards."""
    if dist.is_initialized():
        dist.destroy_process_group()
    patch(distributed_c10d, "_new_process_group_helper", _as_fake)
    join_default_group("fake", FakeStore(), rank=0, world_size=world_size)
    override(_fsdp_param, "_chunk_with_empty", _first_chunk)


def _as_fake(make_group: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A group of any other backend would wait for the other ranks to join it."""
    given = inspect.signature(make_group).bind(*args, **kwargs).arguments
    return make_group(**given | {"backend": dist.Backend("fake"), "backend_options": None})


def _first_chunk(tensor: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
    """Replaces FSDP2's `_chunk_with_empty`, which makes a view of each parameter for every rank.

    That is slow with thousands of ranks, and rank 0 reads only the first view.
    """
    return [tensor.narrow(dim, 0, math.ceil(tensor.size(dim) / num_chunks))]


def unsharded_side(args: tuple[Any, ...], result: Any) -> list[Tensor]:
    """A collective's larger side: what an all-gather fills, and what a reduce-scatter reduces."""
    sides = (tensors_of(side) for side in (*args, result))
    return max(sides, key=lambda tensors: sum(tensor.nbytes for tensor in tensors))


def run_without_data(call: OpCall) -> Any:
    """Runs a c10d operator on empty tensors, for the sake of the `Work` that it returns."""
    nothing = torch.empty(0)
    result = call.func(*tree_map_only(Tensor, lambda _: nothing, call.args), **call.kwargs)
    return (call.args[0], result[1]) if isinstance(result, tuple) else result


def on_local_shards(call: OpCall) -> Any:
    """Runs an elementwise `foreach` operator directly on the DTensors' local shards.

    Returns NotImplemented for any other call, which leaves it to DTensor's own dispatch.
    """
    operator, args, kwargs = call
    if not _ELEMENTWISE.fullmatch(operator.overloadpacket.__name__):
        return NotImplemented
    lists = [each for each in args if isinstance(each, list) and tensors_of(each[:1])]
    has_lone_dtensor = any(isinstance(each, DTensor) for each in args)
    if has_lone_dtensor or not all(
        _are_sharded_alike(column) for column in zip(*lists, strict=True)
    ):
        return NotImplemented
    shards = operator(*map(_local, args), **kwargs)
    if shards is None:
        return None
    return [
        DTensor(shard, like._spec, requires_grad=False) if isinstance(like, DTensor) else shard
        for shard, like in zip(shards, args[0], strict=True)
    ]


def _are_sharded_alike(tensors: tuple[Any, ...]) -> bool:
    if not all(isinstance(each, DTensor) for each in tensors):
        return not any(isinstance(each, DTensor) for each in tensors)  # A parameter in no unit.
    first = tensors[0]._spec
    is_partial = any(placement.is_partial() for placement in first.placements)
    return not is_partial and all(each._spec is first or each._spec == first for each in tensors)


def _local(value: Any) -> Any:
    if isinstance(value, list):
        return [_local(item) for item in value]
    return value._local_tensor if isinstance(value, DTensor) else value
