"""Compares the weights and buffers that the two runs start from."""

from collections.abc import Mapping

from torch import Tensor

from shardcheck.data.trace import Difference
from shardcheck.oracles.reference import tolerance
from shardcheck.oracles.reference.comparer import Measure, from_rank_zero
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
