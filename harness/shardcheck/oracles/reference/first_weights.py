"""Compares the weights and buffers that the two runs start from."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardcheck.data.facts import UnevenlyWritten
from shardcheck.data.trace import Difference
from shardcheck.launch.groups import cpu_group
from shardcheck.oracles.reference import tolerance
from shardcheck.oracles.reference.comparer import Measure, from_rank_zero
from shardcheck.patching import Function, patched
from shardcheck.record.arrays import Array, as_array, assign, comparable, digest, norm
from shardcheck.record.inventory import Inventory


def weight_differences(
    inventory: Inventory, measures: Mapping[str, Measure]
) -> dict[str, Difference]:
    """A collective: unseeded ranks have other norms, and all must come to the same verdict."""
    differences = {}
    for name, measure in measures.items():
        if not measure.is_identical:
            differences[name] = _difference(measure, comparable(inventory.parameters[name]))
    return from_rank_zero(differences) if differences else {}


def adopt_buffers(inventory: Inventory, theirs: Mapping[str, Array]) -> dict[str, Difference]:
    """Returns how the buffers differed on this rank."""
    differences = {}
    for name, buffer in inventory.buffers().items():
        ours, values = as_array(buffer), theirs.get(name)
        # Equal buffers are left alone: an expanded one, like position ids, cannot be written.
        if values is not None and values.shape == ours.shape and digest(values) != digest(ours):
            differences[name] = _difference(Measure.of(values, ours), buffer)
            assign(buffer, values)
    return differences


def _difference(measure: Measure, ours: Tensor) -> Difference:
    size = norm(as_array(ours))
    return measure.difference(size, tolerance.kernel_noise(ours.dtype) * size, size)


def report_uneven_writes(
    inventory: Inventory, names: Collection[str], emit: Callable[[object], None]
) -> None:
    """Finds weights that were loaded on some ranks only. It is a collective.

    FSDP cuts each rank's shard from that rank's own copy. That is harmless if the copies are just
    different draws, and then every rank has written to its copy equally often.
    """
    own = {}
    for name in names:
        parameter = inventory.parameters[name]
        own[name] = parameter.handle._version, digest(as_array(comparable(parameter)))
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own, group=cpu_group())
    unlike_rank_zero: dict[tuple[int, ...], list[str]] = {}
    for name in set(names).intersection(*by_rank):
        writes, digests = zip(*(each[name] for each in by_rank), strict=True)
        signs = tuple((count > writes[0]) - (count < writes[0]) for count in writes)
        if any(signs) and len(set(digests)) > 1:
            unlike_rank_zero.setdefault(signs, []).append(name)
    # If the ranks differ now one way and now another, that is a sampler which rejects and redraws.
    if len(unlike_rank_zero) == 1:
        ((signs, found),) = unlike_rank_zero.items()
        rank = next(rank for rank, sign in enumerate(signs) if sign)
        emit(UnevenlyWritten(tuple(name for name in names if name in found), rank))


def count_truncated_draws_alike() -> None:
    """`trunc_normal_` writes once more on a rank that happened to draw a value out of range."""

    @patched(nn.init, "_no_grad_trunc_normal_")
    def draw(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_inference():
            return original(tensor, *args, **kwargs)
        with torch.autograd._unsafe_preserve_version_counter(tensor):
            return original(tensor, *args, **kwargs)
