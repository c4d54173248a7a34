"""Lets real FSDP run in a rank that has no GPU.

The patches of FSDP each remove an assumption that the compute device differs from the CPU, and
leave sharding and arithmetic alone. FSDP1 accepts `CPUOffload` and offloads nothing.
`complete_gloo` adds the reductions that NCCL has and gloo lacks.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import (
    _flat_param,
    _init_utils,
    _optim_utils,
    fully_sharded_data_parallel,
)
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from shardcheck.patching import Function, override, override_kernel, patch, patched, returning

_signature = functools.cache(inspect.signature)
_CPU = torch.device("cpu")
_split_into_nodes = _init_utils._init_intra_and_inter_node_groups


def set_ranks_per_node(ranks_per_node: int) -> None:
    """Without a mesh, FSDP1's `HYBRID_SHARD` shards over as many ranks as a node has devices."""
    override(
        _init_utils,
        "_init_intra_and_inter_node_groups",
        lambda group, _devices: _split_into_nodes(group, ranks_per_node),
    )


def enable_fsdp_on_cpu() -> None:
    # A torch build for CUDA or MPS would put FSDP2's default mesh on that accelerator.
    override(torch._C, "_get_accelerator", lambda check=False: _CPU)
    patch(fully_sharded_data_parallel, "_init_device_handle", _forcing(device_id=_CPU))
    override(_init_utils, "_warn_cpu_init", returning(None))
    override(_init_utils, "_check_module_states_for_sync_module_states", returning(None))

    # Offloading pins memory and waits for the copy, and both need an accelerator.
    override(torch.Tensor, "pin_memory", lambda tensor, device=None: tensor)
    override(torch.Tensor, "record_stream", returning(None))
    override(torch.cpu.Stream, "synchronize", returning(None), is_new=True)
    # FSDP1 recognises an offloaded gradient by its device. With everything on the CPU, FSDP1 would
    # add a stale gradient to the next step's.
    patch(_flat_param.FlatParamHandle, "__init__", _forcing(offload_params=False))

    # State dicts count on `.cpu()` to copy a gathered buffer, and then free or reuse that buffer.
    override(_flat_param.FlatParamHandle, "to_cpu", lambda _handle: contextlib.nullcontext())
    patch(_optim_utils, "_unflatten_orig_param_states", _forcing(cpu_offload=False))


def _forcing(**forced: object) -> Function:
    """A wrapper that sets these arguments, however the caller passed them."""

    def wrapper(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(**_signature(original).bind(*args, **kwargs).arguments | forced)

    return wrapper


def complete_gloo() -> None:
    _divide_after_summing()
    if torch.__version__ < "2.9":
        _reduce_scatter_as_asked()


def _divide_after_summing() -> None:
    """Makes FSDP2 apply a custom divide factor on gloo, as a sum followed by a division.

    FSDP2 would otherwise ask for PREMUL_SUM, which only NCCL has.
    """

    @patched(_fsdp_collectives, "_get_gradient_divide_factors")
    def choose(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = _signature(original).bind(*args, **kwargs).arguments
        if given.get("factor") is not None:
            given["force_sum_reduction_for_comms"] = True
        return original(**given)


def _reduce_scatter_as_asked() -> None:
    """In torch 2.8, gloo's reduce-scatter sums even when it is asked to average, as by FSDP2.

    It is an all-reduce of which each rank keeps a part. So are these kernels, which pass the
    reduction on.
    """
    c10d = torch.ops.c10d

    def coalesced(keys: Any, outputs: Any, inputs: Any, group: Any, op: Any, *_: Any) -> Any:
        members = dist.ProcessGroup.unbox(group)
        for output, given in zip(outputs, inputs, strict=True):
            whole = given.reshape(-1).clone()
            # Redispatching keeps this all-reduce from the recorder, which saw the reduce-scatter.
            work = c10d.allreduce_.default.redispatch(keys, [whole], group, op, None, False)[1]
            dist.Work.unbox(work).wait()
            output.copy_(whole.view(members.size(), *output.shape)[members.rank()])
        return work

    def of_tensor(keys: Any, output: Any, given: Any, *args: Any) -> Any:
        return output, coalesced(keys, [output], [given], *args)

    def of_lists(keys: Any, outputs: Any, inputs: Any, *args: Any) -> Any:
        return outputs, coalesced(keys, outputs, [torch.stack(parts) for parts in inputs], *args)

    for key in ("CPU", "CUDA"):
        override_kernel(c10d.reduce_scatter_tensor_coalesced_, key, coalesced, with_keyset=True)
        override_kernel(c10d._reduce_scatter_base_, key, of_tensor, with_keyset=True)
        override_kernel(c10d.reduce_scatter_, key, of_lists, with_keyset=True)
