"""What NCCL accepts of a program, and gloo does not.

The kernels lie below the dispatcher's hooks and modes, which so see the call that the program made.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllToAllOptions

from shardcheck.patching import Function, converting, override_kernel, patch

_CPU = torch.device("cpu")
_ONE_TENSOR_FOR_ALL_RANKS = {
    "all_gather_into_tensor": ("output_tensor", "input_tensor"),
    "all_gather_single": ("output_tensor", "input_tensor"),
    "reduce_scatter_tensor": ("output", "input"),
    "reduce_scatter_single": ("output", "input"),
}


def imitate_nccl() -> None:
    # NCCL accepts the ranks' parts stacked or concatenated, and gloo only the latter. Flattened,
    # the two are the same.
    for name in _ONE_TENSOR_FOR_ALL_RANKS.keys() & vars(dist).keys():
        for position, keyword in enumerate(_ONE_TENSOR_FOR_ALL_RANKS[name]):
            patch(dist, name, converting(position, keyword, _flat))
    override_kernel(torch.ops.c10d.allgather_, "CPU", _all_gather)
    override_kernel(torch.ops.c10d.alltoall_, "CPU", _all_to_all)
    _forgive_waits()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def _all_gather(outputs: Any, inputs: Any, group: Any, *_: Any) -> Any:
    """gloo needs every part to have the shape of this rank's."""
    members = dist.ProcessGroup.unbox(group)
    backend: Any = members._get_backend(_CPU)
    parts, own = outputs[0], inputs[0]
    is_even = all(part.shape == own.shape for part in parts)
    # gloo says what is wrong with a list that NCCL would refuse too.
    if is_even or len(parts) != members.size() or parts[members.rank()].numel() != own.numel():
        return outputs, backend.allgather(outputs, inputs).boxed()
    return outputs, _exchange(parts, [own] * len(parts), backend)


def _all_to_all(outputs: Any, inputs: Any, group: Any, *_: Any) -> Any:
    """gloo needs equal parts, if it has this collective at all."""
    return outputs, _exchange(outputs, inputs, dist.ProcessGroup.unbox(group)._get_backend(_CPU))


@torch.no_grad()
def _exchange(outputs: Sequence[Tensor], inputs: Sequence[Tensor], backend: Any) -> Any:
    """Sends input i to rank i, and fills output i from it. Returns the finished work."""
    if len({each.dtype for each in (*outputs, *inputs)}) > 1:
        raise ValueError("The tensors of a collective must have one dtype.")
    sent = torch.cat([each.reshape(-1) for each in inputs])
    sizes = [each.numel() for each in outputs]
    received = sent.new_empty(sum(sizes))
    sent_sizes = [each.numel() for each in inputs]
    work = backend.alltoall_base(received, sent, sizes, sent_sizes, AllToAllOptions())
    work.wait()
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view(output.shape))
    return work.boxed()


def _forgive_waits() -> None:
    """gloo hangs unless the work of each send and recv is waited for exactly once."""
    unfinished: set[dist.Work] = set()  # Freeing a work would cancel its transfer.
    finished: weakref.WeakSet[dist.Work] = weakref.WeakSet()

    def start(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        unfinished.add(work)
        return work

    def wait(original: Function, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        if work in finished:
            return True
        result = original(work, *args, **kwargs)
        if work in unfinished:
            unfinished.remove(work)
            finished.add(work)
        return result

    for name in ("send", "recv"):
        patch(dist.ProcessGroup, name, start)
    patch(dist.Work, "wait", wait)
