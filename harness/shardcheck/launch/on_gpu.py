"""Sets a rank up on its GPU, and proves that the GPU works before the program starts."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardcheck.data.events import Ending
from shardcheck.data.quantities import format_bytes
from shardcheck.launch.gpus import first_sentence
from shardcheck.launch.placement import Placement
from shardcheck.patching import converting, override_kernel, patch, returning

_LEAST_FREE_BYTES = 1 << 30
_FIRST_COLLECTIVE_SECONDS = 60.0


def open_gpu(placement: Placement, index: int) -> Ending | None:
    """Makes the GPU this rank's current device, or returns the ending that says why not."""
    name = f"GPU {placement.gpus[index]}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return Ending("no-cuda", f"CUDA does not start: {first_sentence(error)}")
    # NVML counts a GPU in MIG mode, of which CUDA shows a process one instance at most.
    if (count := torch._C._cuda_getDeviceCount()) < len(placement.gpus):
        return Ending("no-cuda", f"CUDA opens {count} of {len(placement.gpus)} GPUs, as under MIG")
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").add_(1).item()
        free, total = torch.cuda.mem_get_info()
    except RuntimeError as error:
        reason = first_sentence(error)
        if "busy or unavailable" in reason:
            reason += ", as in exclusive-process mode, where both runs cannot have it"
        return Ending("bad-gpu", f"{name} cannot be used: {reason}")
    # Unless it was asked for, a GPU that is half full is left to the job that fills it.
    if free < (_LEAST_FREE_BYTES if placement.is_demanded else total // 2):
        sizes = f"{format_bytes(free)} of {format_bytes(total)}"
        return Ending("bad-gpu", f"{name} is busy: {sizes} are free")
    return None


def try_collective(backend: str, end: Callable[[Ending], object]) -> None:
    """NCCL connects at its first collective, where a failure would be blamed on the program."""
    silence = f"{backend} completes no all-reduce in {_FIRST_COLLECTIVE_SECONDS:g} s"
    alarm = threading.Timer(_FIRST_COLLECTIVE_SECONDS, end, [Ending("no-cuda", silence)])
    alarm.start()
    try:
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        total.item()
    except RuntimeError as error:
        end(Ending("no-cuda", f"{backend} cannot connect the GPUs: {first_sentence(error)}"))
    alarm.cancel()


def use_math_attention() -> None:
    """Keeps SDPA on its math backend, whatever the program selects.

    The backward of the fused kernels is deterministic only in torch's strict mode, in which
    other operators that programs need would raise.
    """
    for kernel in ("math", "flash", "mem_efficient", "cudnn"):
        setter = f"_set_sdp_use_{kernel}"
        patch(torch._C, setter, converting(0, "enabled", returning(kernel == "math")))
        getattr(torch._C, setter)(True)


def gather_tensors_one_by_one(dispatch_key: str) -> None:
    """gloo's coalesced all-gather, which `full_tensor()` calls, segfaults on CUDA tensors."""

    def all_gather(outputs: list[Tensor], inputs: list[Tensor], group: Any, *_: Any) -> Any:
        for output, shard in zip(outputs, inputs, strict=True):
            _, work = torch.ops.c10d._allgather_base_(output.view(-1), shard.reshape(-1), group)
            dist.Work.unbox(work).wait()
        return work

    override_kernel(torch.ops.c10d.allgather_into_tensor_coalesced_, dispatch_key, all_gather)
