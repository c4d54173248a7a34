"""What is known of each rank of a run, whatever the ranks compute."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardcheck.data.finding import Location


@dataclass(frozen=True)
class Collective:
    """Sent before the call, since a mismatched collective can abort the process."""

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
    """The rank's main thread has not moved since the last beat."""

    beats: int
    on_link: Literal["sending", "receiving"] | None


@dataclass(frozen=True)
class Ending:
    kind: Literal[
        "finished",
        "raised",
        "bug",  # in shardcheck
        "died",
        "lost",  # with another node
        "timeout",
        "deadlock",
        "stopped",  # by the watchdog, because of another rank
        "bad-gpu",  # another GPU may work
        "no-cuda",  # no GPU will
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
    """In order, for each process group."""
    ending: Ending | None = None
    output: bytes = b""

    def calls_in(self, collective: Collective) -> list[Collective]:
        return self.collectives.get((collective.group, collective.members), [])


@dataclass(frozen=True)
class Disagreement:
    """The first position in a group's sequence at which its members did not do the same."""

    calls: dict[int, Collective | None]

    @property
    def is_conflict(self) -> bool:
        """They made different calls, rather than some making none."""
        made = [call for call in self.calls.values() if call]
        return not all(made[0].matches(call) for call in made)


def disagreement_at(logs: Sequence[RankLog], call: Collective, index: int) -> Disagreement | None:
    sequences = {rank: logs[rank].calls_in(call) for rank in call.members}
    calls = {rank: made[index] if index < len(made) else None for rank, made in sequences.items()}
    found = Disagreement(calls)
    return found if found.is_conflict or None in calls.values() else None


def disagreements(logs: Sequence[RankLog]) -> list[Disagreement]:
    """The first disagreement of each process group that has one."""
    longest = {
        key: calls
        for log in logs
        for key, calls in log.collectives.items()
        if len(calls) == max(len(other.collectives.get(key, ())) for other in logs)
    }
    firsts = (
        next(filter(None, (disagreement_at(logs, call, at) for at, call in enumerate(calls))), None)
        for calls in longest.values()
    )
    return [first for first in firsts if first]
