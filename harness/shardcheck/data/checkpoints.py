"""What a job holds after each step, and what it writes to its files and reads from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import Fingerprint

Format = Literal["torch", "safetensors", "distributed"]


class Progress(NamedTuple):
    """How far a job has come."""

    model: int
    """Which of its models it trains, from 0."""
    steps: int


@dataclass(frozen=True)
class TrainingState:
    """One rank's part of what a checkpoint has to keep. The mappings are by FQN."""

    progress: Progress
    point: Literal["start", "update", "close", "restored"]
    """At the first forward, after an update, at the end of a step that changed the weights again,
    or at the first backward of the run and after each load."""
    weights: Mapping[str, Fingerprint]
    trainable: Mapping[str, str]
    """For each trainable parameter, the prefix of its model among the job's."""
    optimizer: Mapping[str, Mapping[str, bytes]]
    """A few elements, as doubles, of each entry of the parameter's optimizer state."""


@dataclass(frozen=True)
class Loaded:
    """The program has read a file, or has put a state dict into a module or an optimizer."""

    what: Literal["file", "module", "optimizer"]
    location: Location | None
    path: str = ""


@dataclass(frozen=True)
class Written:
    """A file or a distributed checkpoint, as it was read back right after it had been saved."""

    progress: Progress
    """A step counts from its backward on, since an update by hand cannot be seen."""
    may_precede_update: bool
    path: str
    format: Format
    lines: tuple[Location, ...]
    """The user's lines that saved it, the innermost first."""
    tensors: Mapping[str, Fingerprint] = field(default_factory=dict)
    """Those of floating point. The keys of nested containers are joined by "/"."""
    optimizer: frozenset[int] = frozenset()
    """The digests of the tensors that are an optimizer's state. They are not in `tensors`."""
    write_error: str = ""
    read_error: str = ""


@dataclass(frozen=True)
class Interrupted:
    """`folder` has the script's files as they would be if the job were killed after this step."""

    step: int
    folder: str


@dataclass(frozen=True)
class RatesAhead:
    """For each scheduler, its rates to come, as of the first update after that save."""

    rates: Sequence[Sequence[float]]
