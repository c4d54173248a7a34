"""How a run's model and data are spread over its ranks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Region:
    """The part of a tensor that one rank holds: a box, or a run of its flattened elements."""

    start: tuple[int, ...]
    size: tuple[int, ...]
    flat: bool = False
    order: tuple[int, ...] | None = None
    """The dimensions in memory order, if the tensor is not contiguous (as with channels_last).
    FSDP1 flattens a tensor in that order."""

    def shaped(self, flat: "NDArray[Any]", shape: tuple[int, ...]) -> "NDArray[Any]":
        """Views the buffer `flat` as the unsharded tensor, with its dimensions laid out in `order`.

        `of` can then return a view of that tensor, and need not copy.
        """
        if self.order is None:
            return flat.reshape(shape)
        inverse = [self.order.index(axis) for axis in range(len(shape))]
        return flat.reshape([shape[axis] for axis in self.order]).transpose(inverse)

    def of(self, whole: "NDArray[Any]") -> "NDArray[Any]":
        """This region of the unsharded tensor."""
        box = (slice(at, at + size) for at, size in zip(self.start, self.size, strict=True))
        # Without the ellipsis, indexing a 0-d array would give a scalar and not a view.
        index: tuple[slice | EllipsisType, ...] = (*box, ...)
        whole = whole.transpose(self.order) if self.order else whole
        return (whole.reshape(-1) if self.flat else whole)[index]


@dataclass(frozen=True)
class Topology:
    """Who holds what, who is whose replica, and who shares a batch."""

    batches: Sequence[int]
    """For each rank, the number of the batch that it trains on."""
    regions: Sequence[Mapping[str, Hashable]] = ()
    """For each rank, the part that it holds of each tensor. Equal parts are replicas."""

    @property
    def data_parallel_ranks(self) -> list[int]:
        """One rank for each batch."""
        return [self.batches.index(batch) for batch in dict.fromkeys(self.batches)]

    @property
    def data_parallel_size(self) -> int:
        return len(set(self.batches))

    def first_replica(self, name: str, rank: int) -> int:
        """The lowest rank that holds the same part of this tensor as `rank` does."""
        for other, held in enumerate(self.regions[:rank]):
            if name in held and held[name] == self.regions[rank][name]:
                return other
        return rank
