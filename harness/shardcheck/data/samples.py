"""What each rank trains on: the epochs of its data loaders, and the noise that it draws."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardcheck.data.finding import Location


@dataclass(frozen=True)
class Sampling:
    """How a loader picks its samples from a dataset that has indices."""

    choices: int
    """How many samples it may pick from. A `Subset` or a list of indices leaves fewer than all."""
    choices_digest: int
    ways: int
    """Into how many parts its samplers say that they split the choices."""
    repeats: bool
    """It says that it gives a sample more than once in an epoch."""
    shuffles: bool
    """It draws random numbers for its order."""


@dataclass(frozen=True)
class Contents:
    """Tells whether an index means the same sample on two ranks."""

    digest: int
    """Of a few samples, with every generator seeded alike."""
    is_drawn: bool
    """Random numbers go into them, so equal datasets may have different digests."""


@dataclass(frozen=True)
class Epoch:
    """One pass over a dataset that has indices, worked out ahead of the training on it.

    What could not be worked out keeps its default.
    """

    dataset: int
    """A rank numbers its datasets in the order in which it first trains on them."""
    location: Location | None
    batch_size: int
    is_split: bool
    """The model is called with only a part of a batch, which may be this rank's share of it."""
    packed: bytes
    """The indices as 64-bit integers. Those of a `Subset` refer to the dataset beneath it."""
    is_whole: bool = False
    """If not, these are only the first indices."""
    batches: int | None = None
    is_read_to_the_end: bool = False
    """The script's loop over it can end in no other way."""
    may_move_on: bool = True
    """The sampler may choose its next order at the end of this pass, which winding down cuts."""
    sampling: Sampling | None = None
    contents: Contents | None = None

    @property
    def samples(self) -> Sequence[int]:
        return array("q", self.packed)

    @property
    def length(self) -> int | None:
        """The number of samples in the whole epoch."""
        if self.is_whole:
            return len(self.samples)
        return self.batches and self.batches * self.batch_size


@dataclass(frozen=True)
class Streamed:
    """Further batches from the first pass over an iterable dataset, which has no indices."""

    dataset: int
    location: Location | None
    workers: int
    is_split: bool
    batches: tuple[tuple[int, ...], ...]
    """A digest of each sample."""


class CallSite(NamedTuple):
    """A place in the user's code. One line may have several."""

    location: Location | None
    instruction: int


@dataclass(frozen=True)
class Noise:
    """The random numbers of this call went into a loss as values, not as a mask or an order."""

    call: CallSite
    numel: int
    digest: int
    """Of the numbers, and of which part of them was taken."""


@dataclass(frozen=True)
class DrawnBeforeLoading:
    """The random values that the user's code drew before training, and may have made data of."""

    digest: int
