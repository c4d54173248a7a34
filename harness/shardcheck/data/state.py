"""What is recorded of the state that no averaged gradient keeps in order, on one rank."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import Fingerprint


@dataclass(frozen=True)
class Copy:
    """The copies of weights that one container or module holds, such as their moving average."""

    step: int
    """The number of steps that have been taken."""
    holder: str
    """An expression for it in the program."""
    parts: Mapping[str, Fingerprint]
    """By their FQN in a module, or else by that of the weight that they were made from."""
    is_whole: bool
    """Whether it has the weights' own shapes. A shard of FSDP1 may have all of one's elements."""
    is_recognised: bool
    """Whether its values have been seen to be the weights'. If not, only its shapes are alike."""
    is_new: bool
    """Whether it was made from the weights since the probe last looked."""


@dataclass(frozen=True)
class LooseTensor:
    """A tensor that backward reaches and an optimizer trains, but no model holds, after a step."""

    step: int
    key: Hashable
    """Equal on the ranks that hold the same part of it."""
    name: str
    location: Location | None
    """Where its optimizer was built."""
    first: int
    """A digest of its values before its first update."""
    seed: int
    """That of torch's global generator at the time."""
    digest: int
    gradient: int
    """A digest of the gradient that the optimizer got."""
    is_per_sample: bool
    """Whether the gradient reached exactly one row for each sample of this rank's batch."""


@dataclass(frozen=True)
class ChangedBuffer:
    """A buffer that this step or an earlier one has changed, after the step."""

    step: int
    name: str
    first: int
    """A digest of the values that it began with."""
    digest: int
    start: Fingerprint
    """Of the values that it began with."""
    fingerprint: Fingerprint
    is_kept: bool
    """Whether it is saved with the model, and has only been written in place."""


@dataclass(frozen=True)
class BuffersUsed:
    """The changing buffers whose values, kept from an earlier pass, went into a training pass."""

    step: int
    digests: Mapping[str, frozenset[int]]
    """Of each, as it was when it was read."""
    locations: Mapping[str, Location | None]
