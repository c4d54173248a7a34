"""What the ranks record when a failing check is run again. See [Note: The trail]."""

import math
from array import array
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shardcheck.data.finding import Location

Boundary = Literal["forward", "backward", "before update", "after update", "close"]
"""Before a call of a model, after backward, around the optimizer's step, and at the step's end."""
ValueKind = Literal["input", "weight", "buffer", "output"]
Role = Literal["weight", "gathered weight", "gradient", "optimizer state"]


@dataclass(frozen=True, slots=True)
class Sketch:
    """A random projection of a tensor. It keeps distances roughly, and those of shards add up."""

    shape: tuple[int, ...]
    numel: int
    """How many of the elements went into it."""
    packed: bytes
    nans: int
    noise: float
    """The relative error of a kernel that computes in the tensor's dtype."""

    @property
    def sums(self) -> Sequence[float]:
        return array("d", self.packed)

    @property
    def norm(self) -> float:
        return math.hypot(*self.sums)

    def __add__(self, other: "Sketch") -> "Sketch":
        sums = array("d", map(math.fsum, zip(self.sums, other.sums, strict=True)))
        numel, nans = self.numel + other.numel, self.nans + other.nans
        return Sketch(self.shape, numel, sums.tobytes(), nans, max(self.noise, other.noise))

    def distance(self, other: "Sketch") -> float:
        if (self.shape, bool(self.nans)) != (other.shape, bool(other.nans)):
            return math.inf
        return math.dist(self.sums, other.sums)

    def differs(self, other: "Sketch") -> bool:
        return self.distance(other) > max(self.noise, other.noise) * other.norm


Shard = tuple[Hashable, Sketch]
"""The region of a tensor that a rank holds, and the sketch of that region."""


@dataclass(frozen=True)
class Value:
    """What one call of a module was given, computed with or returned."""

    kind: ValueKind
    module: str
    caller: str | None
    """For an input, the module in whose forward the call is made. None for a model's."""
    sketches: Mapping[str, Sketch | None]
    """By FQN, or else by position. None for a tensor whose memory has been freed."""
    location: Location | None


@dataclass(frozen=True)
class StoredWeights:
    """The weights as the optimizer holds them. It ends a stretch of the trail."""

    step: int
    boundary: Boundary
    shards: Mapping[str, Shard]
    location: Location | None
    is_training: bool


@dataclass(frozen=True)
class UnreducedGradients:
    """What autograd computed on this rank in one backward, in the order in which it did."""

    sketches: Mapping[str, Sketch]


@dataclass(frozen=True)
class OptimizerState:
    """What an optimizer holds as it is about to step, by FQN and then by key."""

    tensors: Mapping[str, Mapping[str, Shard]]
    numbers: Mapping[str, Mapping[str, object]]
    """The hyperparameters, and counters such as `step`."""


@dataclass(frozen=True)
class Use:
    """An operator of the program's that was given a parameter's memory."""

    action: Literal["writes", "rebinds", "initialises", "reads", "reduces", "fails"]
    """Only reads outside the call of the parameter's unit are recorded."""
    role: Role
    names: tuple[str, ...]
    operator: str
    location: Location | None
    is_freed: bool = False


@dataclass(frozen=True)
class WholeMeetsShard:
    """An operator failed on a parameter's shard and on a tensor of its unsharded shape."""

    name: str
    location: Location | None
    made_at: Location | None


@dataclass(frozen=True)
class CrashedInUnit:
    """The parameters of the unit whose code in FSDP raised."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Call:
    """A call of the program's that changes how these parameters are treated."""

    text: str
    names: frozenset[str]
    location: Location | None
    is_wrap: bool = False
