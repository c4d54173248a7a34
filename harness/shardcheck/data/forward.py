"""What was seen of the forward pass of a tensor-parallel model."""

from dataclasses import dataclass

from shardcheck.data.finding import Location
from shardcheck.data.trace import Sample


@dataclass(frozen=True)
class TensorParallel:
    """A forward pass made DTensors that span several ranks, as tensor-parallel layers do."""


@dataclass(frozen=True)
class DeclaredReplicated:
    """A module declared its input to be equal on `ranks`. The ranks count these calls alike."""

    ranks: tuple[int, ...]
    step: int
    module: str
    value: Sample
    location: Location | None
    called_at: Location | None
    """The line that called the model."""
    batch: int | None
    """A digest of the model's inputs. None if they may rightly differ, being split by sequence."""
    random_state: int | None
    """A digest of the RNG state, if this forward pass has drawn random numbers by now."""
    drawn_in: str | None
    """The module that drew them first."""


@dataclass(frozen=True)
class TwinSkipped:
    """No unsharded twin could be had of a model, or it could not follow."""

    reason: str


@dataclass(frozen=True)
class LoneLayer:
    """The program called a sharded layer outside any model, as a chunked loss calls the head."""


@dataclass(frozen=True)
class Deviation:
    """The first activation that differs between a model and its unsharded twin."""

    module: str
    """The innermost module whose own code made it."""
    kind: str
    """That module's class."""
    activation: str
    """Which one, as in "the input of down"."""
    distance: float
    tolerance: float
    """Both are relative to the activation's norm."""
    location: Location | None
    parameters: tuple[str, ...]
    """The weights of the column-parallel layers that feed it."""


@dataclass(frozen=True)
class TwinCompared:
    """One forward pass of a model was compared with that of its unsharded twin."""

    ranks: int
    deviation: Deviation | None = None
    fused: tuple[str, ...] = ()
    """The deviation goes if the rows of these weights are read as interleaved by rank."""
    parts: int = 0
    """The number of layers that are fused in the first of them."""
    undivided: tuple[str, ...] = ()
    """The deviation goes if these constants of the model are multiplied by `ranks`."""
