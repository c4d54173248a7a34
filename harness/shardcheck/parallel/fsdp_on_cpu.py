"""Lets real FSDP run in a rank that has no GPU.

Each patch removes an assumption that the compute device differs from the CPU. None of them
touches sharding, collectives or arithmetic. FSDP1 accepts `CPUOffload` and offloads nothing.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch.distributed.fsdp import (
    _flat_param,
    _init_utils,
    _optim_utils,
    fully_sharded_data_parallel,
)
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from shardcheck.patching import Function, override, patch, patched, returning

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


def divide_after_summing() -> None:
    """Makes FSDP2 apply a custom divide factor on gloo, as a sum followed by a division.

    FSDP2 would otherwise ask for PREMUL_SUM, which only NCCL has.
    """

    @patched(_fsdp_collectives, "_get_gradient_divide_factors")
    def choose(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = _signature(original).bind(*args, **kwargs).arguments
        if given.get("factor") is not None:
            given["force_sum_reduction_for_comms"] = True
        return original(**given)
