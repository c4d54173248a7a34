"""What the launcher logs of each rank, whatever it computes: its collectives, and how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardcheck.data.finding import Location


@dataclass(frozen=True)
class Collective:
    """A collective call. A rank logs it beforehand, since a mismatch can abort the process."""

    operation: str
    group: str
    members: tuple[int, ...]
    numel: int | None
    """None where ranks may rightly differ."""
    dtype: str
    nbytes: int
    unit: str | None
    location: Location | None

    def matches(self, other: "Collective") -> bool:
        same_unit = self.unit == other.unit or None in (self.unit, other.unit)
        same_data = self.numel is None or (self.numel, self.dtype) == (other.numel, other.dtype)
        return self.operation == other.operation and same_data and same_unit


@dataclass(frozen=True)
class Heartbeat:
    """Sent regularly by a background thread, so that the watchdog can tell a hung rank."""

    beats: int
    """For how many heartbeats in a row the main thread has stood at the same instruction."""
    on_link: Literal["sending", "receiving"] | None
    """What the rank is doing on the link to its twin in the other run, if anything."""


@dataclass(frozen=True)
class Ending:
    """How one rank ended."""

    kind: Literal[
        "finished",
        "raised",
        "bug",  # shardcheck's own code raised.
        "died",  # The process exited, or got a signal, without reporting an ending.
        "lost",  # The connection to the rank's node broke.
        "timeout",
        "deadlock",
        "stopped",  # The watchdog ended it, because of another rank.
        "bad-gpu",  # Its GPU is unusable, but another may work.
        "no-cuda",  # CUDA is unusable, so no GPU will work.
    ]
    error: str = ""
    traceback: str = ""
    location: Location | None = None
    exit_code: int | None = None
    """Negative for a signal."""


@dataclass
class RankLog:
    events: list[object] = field(default_factory=list)
    collectives: dict[tuple[str, tuple[int, ...]], list[Collective]] = field(default_factory=dict)
    """The rank's calls in order, for each process group. The key is its name and its members."""
    ending: Ending | None = None
    output: bytes = b""

    def calls_in(self, collective: Collective) -> list[Collective]:
        """This rank's calls in the process group of `collective`."""
        return self.collectives.get((collective.group, collective.members), [])


@dataclass(frozen=True)
class Disagreement:
    """A position in a process group's sequence of collectives at which its ranks differ."""

    calls: dict[int, Collective | None]
    """Each rank's call at that position; None if it has not made one."""

    @property
    def entered(self) -> dict[int, Collective]:
        return {rank: call for rank, call in self.calls.items() if call}

    @property
    def is_conflict(self) -> bool:
        """The ranks made different calls. Otherwise some are only missing, and may yet come."""
        made = list(self.entered.values())
        return not all(made[0].matches(call) for call in made)


def disagreement_at(logs: Sequence[RankLog], call: Collective, index: int) -> Disagreement | None:
    """How the ranks of `call`'s process group differ in their call number `index`, if they do."""
    sequences = {rank: logs[rank].calls_in(call) for rank in call.members}
    calls = {rank: made[index] if index < len(made) else None for rank, made in sequences.items()}
    found = Disagreement(calls)
    return found if found.is_conflict or None in calls.values() else None


def disagreements(logs: Sequence[RankLog]) -> list[Disagreement]:
    """The first disagreement of each process group that has one."""
    longest: dict[object, list[Collective]] = {}
    for log in logs:
        for group, calls in log.collectives.items():
            if all(len(calls) >= len(other.collectives.get(group, ())) for other in logs):
                longest[group] = calls
    found = []
    for calls in longest.values():
        for index, call in enumerate(calls):
            if disagreement := disagreement_at(logs, call, index):
                found.append(disagreement)
                break
    return found
