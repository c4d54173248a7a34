"""Gives the CPU those of torch's own operations that it lacks, or does differently from CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardcheck.fake_cuda.attention import attend_on_dtensors
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.fake_cuda.dtensor_random import track_random_operators
from shardcheck.fake_cuda.nccl import imitate_nccl
from shardcheck.patching import Function, override, override_kernel, patch, returning, when_imported


def add_cuda_kernels(place: DeviceMap) -> None:
    note = place.note
    mask_dropout()
    attend_on_dtensors()
    track_random_operators(place)
    imitate_nccl()
    when_imported("torch.nn.attention.flex_attention", _train_flex_attention, note)

    def sync_batch_norm(original: Function, norm: nn.SyncBatchNorm, input: Tensor) -> Any:
        if not norm.training:
            return original(norm, input)
        note("SyncBatchNorm ran as plain torch, with statistics that are summed over the ranks.")
        return _normalise_over_ranks(norm, input)

    patch(nn.SyncBatchNorm, "forward", sync_batch_norm)
    # DDP refuses SyncBatchNorm on the CPU.
    patch(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", returning(None))


@functools.cache
def mask_dropout() -> None:
    """Makes dropout save a bool mask, as on CUDA.

    The CPU's saves noise in the input's dtype. Activation checkpointing then refuses a
    recomputation in which that dtype is another, as under FSDP1's mixed precision.
    """

    def dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
        if train and 0 < p < 1:
            return torch.native_dropout(tensor, p, train)[0]
        return tensor * 0 if train and p else tensor

    for key in ("AutogradCPU", "CPU"):
        override_kernel(torch.ops.aten.dropout, key, dropout)


def _train_flex_attention(flex: Any, note: Callable[[str], None]) -> None:
    """On the CPU flex attention has no backward, but autograd can follow its math version."""
    from torch._higher_order_ops.flex_attention import math_attention

    def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
        note("flex_attention ran as plain torch.")
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        with torch.autocast("cpu", enabled=False):
            return math_attention(query, key, value, *rest)

    override(flex, "_validate_device", returning(None))
    override(flex, "flex_attention_hop", attend)


def _normalise_over_ranks(norm: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    norm._check_input_dim(input)
    values = input.double().transpose(0, 1).flatten(1)
    local = values.sum(1), values.square().sum(1), torch.ones_like(values).sum(1)
    total, squares, count = _sum_over_ranks(torch.stack(local), norm.process_group)
    mean = total / count
    variance = squares / count - mean.square()
    if norm.track_running_stats:
        _update_statistics(norm, mean, variance * count / (count - 1))
    output = (input.movedim(1, -1) - mean) * torch.rsqrt(variance + norm.eps)
    if norm.weight is not None:
        output = output * norm.weight
    if norm.bias is not None:
        output = output + norm.bias
    result: Tensor = output.movedim(-1, 1).to(input.dtype)
    return result.contiguous()


@torch.no_grad()
def _update_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, new in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(new.to(running.dtype), momentum)


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce. Each rank's loss depends on the sum, so its gradient is all-reduced too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        dist.all_reduce(total := tensor.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient.contiguous(), context.group), None


_sum_over_ranks: Callable[[Tensor, Any], Tensor] = _SumOverRanks.apply
