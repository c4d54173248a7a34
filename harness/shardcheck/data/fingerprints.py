"""A few numbers by which a tensor can be recognised, whether it is whole or in shards."""

import math
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

POSITIONS = 32
"""How many elements a fingerprint keeps. Which ones depends only on the unsharded shape."""
# The sums of squares are taken in float64, in an order that differs with the sharding.
_SUMMATION = 1e-9


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Describes one region of a tensor, which may be all of it."""

    shape: tuple[int, ...]
    """That of the unsharded tensor."""
    region: Hashable
    """None for the whole tensor."""
    numel: int
    squares: float
    """The sum of the squares of the region's elements."""
    packed: bytes
    """A double for each of the `POSITIONS`, which is 0 if it lies outside the region."""
    digest: int
    """Of evenly spaced elements of the region, so a shard has it even when its origin is lost."""
    epsilon: float
    """Of the dtype."""

    @property
    def values(self) -> "array[float]":
        return array("d", self.packed)

    @property
    def is_whole(self) -> bool:
        return self.numel >= math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Such a tensor, like a fresh bias, could be a copy of many others."""
        return math.isclose(self.squares, self.numel * max(map(abs, self.values)) ** 2)

    def is_copy_of(self, source: "Fingerprint") -> bool:
        """Whether it has the same values, or those that a cast to its coarser dtype gives."""
        if self.epsilon > source.epsilon:
            return self.is_close(source, self.epsilon)
        return self.packed == source.packed and self._has_size_of(source, _SUMMATION)

    def is_close(self, other: "Fingerprint", tolerance: float) -> bool:
        """`tolerance` is relative to the tensor's norm."""
        if not self._has_size_of(other, 2 * tolerance):
            return False
        return math.dist(self.values, other.values) <= tolerance * math.hypot(*other.values)

    def _has_size_of(self, other: "Fingerprint", tolerance: float) -> bool:
        is_alike = (self.shape, self.numel) == (other.shape, other.numel)
        return is_alike and math.isclose(self.squares, other.squares, rel_tol=tolerance)


def joined(parts: Iterable[Fingerprint]) -> Fingerprint:
    """The fingerprint of these regions of one tensor together. Of replicas, the first counts."""
    by_region: dict[Hashable, Fingerprint] = {}
    for part in parts:
        by_region.setdefault(part.region, part)
    distinct = list(by_region.values())
    if None in by_region or len(distinct) == 1:
        return by_region.get(None, distinct[0])
    columns = zip(*(part.values for part in distinct), strict=True)
    numel = sum(part.numel for part in distinct)
    return replace(
        distinct[0],
        region=None if numel == math.prod(distinct[0].shape) else tuple(by_region),
        numel=numel,
        squares=sum(part.squares for part in distinct),
        packed=array("d", map(sum, columns)).tobytes(),
        digest=0,
    )
