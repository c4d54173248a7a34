"""What came of running a script as one process, on the batches of all its ranks."""

from dataclasses import dataclass

from shardcheck.data.trace import Difference


@dataclass(frozen=True)
class NotJoined:
    """One process could not take the step that the ranks took."""

    reason: str


@dataclass(frozen=True)
class JoinedCompared:
    """The ranks' gradient of the first step, against that of one process."""

    difference: Difference
    """Over the whole model: a larger batch is summed in another order, which moves small ones."""
    parameters: tuple[str, ...]
    """Those that differ by more than their share of the tolerance, the worst first."""
