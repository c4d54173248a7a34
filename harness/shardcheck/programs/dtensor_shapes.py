"""Shares between checks the shapes that DTensor works out for each operator's result.

DTensor gets them by running the operator on fake tensors, which takes a tenth of a warm check. They
depend only on the operator and on its arguments' shapes, and so hold in any later fork.
"""

import pickle
from typing import Any

import torch
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from shardcheck.launch.protocol import current_job
from shardcheck.launch.rank import Rank, Remembered
from shardcheck.patching import Function, patched

_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.layout, torch.memory_format)


def remember_result_shapes(rank: Rank) -> None:
    @patched(ShardingPropagator, "_propagate_tensor_meta_non_cached")
    def propagate(original: Function, propagator: Any, schema: Any) -> Any:
        # A user's own operator may be edited between two checks.
        if schema.op.namespace != "aten" or torch.compiler.is_compiling():
            return original(propagator, schema)
        try:
            arguments = _described((schema.args_schema, list(schema.kwargs_schema.items())))
        except TypeError:
            return original(propagator, schema)
        key = f"{schema.op} {arguments} {torch.get_default_dtype()}"
        if key in current_job.remembered:
            return pickle.loads(current_job.remembered[key])
        shapes = original(propagator, schema)
        rank.emit(Remembered(key, pickle.dumps(shapes)))
        return shapes


def _described(argument: object) -> object:
    if isinstance(argument, list | tuple):
        return [_described(each) for each in argument]
    if isinstance(argument, DTensorSpec):
        return argument.tensor_meta, argument.mesh.device_type
    if isinstance(argument, _CONSTANTS):
        return argument
    raise TypeError("Its text does not say all that matters of it.")
