"""Sees every collective, whoever calls it.

The hook sits in the dispatcher, below both `torch.distributed` and the functional collectives
that DTensor uses, and so does not depend on what the Python functions are called.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardcheck.data.events import Collective
from shardcheck.parallel.parameters import dtype_name
from shardcheck.patching import override_kernel, patched
from shardcheck.patching.user_code import current_user_line, module_of, stack
from shardcheck.record.trees import tensors_in

# The operators of `torch.ops.c10d`, each with the name that reports use for it.
_OPERATIONS = {
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "allgather_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "monitored_barrier_": "barrier",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "scatter_": "scatter",
}
# In these operations, correct ranks may pass tensors of different sizes.
_SIZED_BY_RANK = frozenset({"all_to_all", "barrier", "gather", "scatter"})


def watch_collectives(on_call: Callable[[Collective], None]) -> None:
    """Calls `on_call` before each collective. The event's `unit` is left for the callee to fill."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(op: Any, operation: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        on_call(_describe(operation, args))
        return op.redispatch(keys & below, *args, **kwargs)

    for name, operation in _OPERATIONS.items():
        operator = getattr(torch.ops.c10d, name)
        hook = functools.partial(kernel, operator.default, operation)
        override_kernel(operator, "BackendSelect", hook, with_keyset=True)

    # Creating a process group blocks until all members arrive, so it can hang like a collective.
    @patched(distributed_c10d, "_new_process_group_helper")
    def make_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, _, members, _, _, name = [*args, kwargs.get("group_name", "")][:6]
        if dist.is_initialized() and dist.get_rank() in members:
            group, line = f"new {name}", current_user_line()
            on_call(Collective("new_group", group, tuple(members), None, "uint8", 0, None, line))
        return original(*args, **kwargs)


def calling_unit() -> object | None:
    """The `core` of the FSDP unit whose code is running, if any is."""
    for frame in stack():
        if module_of(frame).startswith("torch.distributed.fsdp"):
            for name in ("handle", "self"):
                found: object = frame.f_locals.get(name)
                if type(found).__name__ in ("FSDPParamGroup", "FlatParamHandle"):
                    return found
    return None


def _describe(operation: str, args: tuple[Any, ...]) -> Collective:
    # A c10d operator takes its tensors first, and then the process group as a ScriptObject.
    group_index = next(i for i, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(args[group_index])
    # Of the input and the output, the larger one is the unsharded tensor.
    sides = [list(tensors_in(side)) for side in args[:group_index]]
    whole = max(sides, key=lambda side: sum(tensor.numel() for tensor in side))
    numel = sum(tensor.numel() for tensor in whole)
    return Collective(
        operation=operation,
        group=group.group_name,
        members=tuple(dist.get_process_group_ranks(group)),
        numel=None if operation in _SIZED_BY_RANK else numel,
        dtype=str(dtype_name(whole[0].dtype)) if whole else "uint8",
        nbytes=sum(tensor.numel() * tensor.itemsize for tensor in whole),
        unit=None,
        location=current_user_line(),
    )
