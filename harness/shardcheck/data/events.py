"""What the launcher logs of each rank, whatever it computes: its communication, and its ending."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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


class Channel(NamedTuple):
    """One rank's end of a line. Sends and recvs at its two ends are paired in their order."""

    operation: Literal["send", "recv"]
    group: str
    peer: int | None
    tag: int


@dataclass(frozen=True)
class Transfer:
    """A send or a recv. A rank logs it beforehand, and may wait for it much later."""

    operation: Literal["send", "recv"]
    group: str
    peer: int | None
    """The global rank at the other end. None for a recv from any rank."""
    tag: int
    numel: int
    dtype: str
    nbytes: int
    location: Location | None

    @property
    def channel(self) -> Channel:
        return Channel(self.operation, self.group, self.peer, self.tag)

    def channel_of_peer(self, rank: int) -> Channel:
        """The other end, if `rank` made this call."""
        return Channel("recv" if self.operation == "send" else "send", self.group, rank, self.tag)


@dataclass(frozen=True)
class Awaited:
    """A rank cannot go on until this transfer is over."""

    transfer: Transfer
    index: int
    """Its position among the rank's transfers on that channel."""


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
    transfers: dict[Channel, list[Transfer]] = field(default_factory=dict)
    awaited: dict[Channel, Awaited] = field(default_factory=dict)
    """On each channel, the furthest transfer that the rank has waited for."""

    def add_transfer(self, event: Transfer | Awaited) -> None:
        if isinstance(event, Transfer):
            self.transfers.setdefault(event.channel, []).append(event)
            return
        channel = event.transfer.channel
        if channel not in self.awaited or self.awaited[channel].index < event.index:
            self.awaited[channel] = event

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


def unanswered(logs: Sequence[RankLog], rank: int) -> Awaited | None:
    """A transfer that the rank waits for, and whose other half has not been started."""
    for awaited in logs[rank].awaited.values():
        if awaited.index >= count_answers(logs, rank, awaited.transfer):
            return awaited
    return None


def count_answers(logs: Sequence[RankLog], rank: int, call: Transfer) -> int:
    """At most how many of the transfers on `call`'s channel have their other half."""
    far = call.channel_of_peer(rank)
    if call.peer is None:
        return sum(len(log.transfers.get(far, ())) for log in logs)
    theirs = logs[call.peer].transfers
    return len(theirs.get(far, ())) + len(theirs.get(far._replace(peer=None), ()))


def other_size(logs: Sequence[RankLog], rank: int, call: Transfer, index: int) -> Transfer | None:
    """The other half of the rank's transfer number `index`, if that has another size."""
    if call.peer is None:
        return None
    receiver = call.peer if call.operation == "send" else rank
    if Channel("recv", call.group, None, call.tag) in logs[receiver].transfers:
        return None  # A recv from any rank leaves open which calls are paired.
    theirs = logs[call.peer].transfers.get(call.channel_of_peer(rank), ())
    return theirs[index] if index < len(theirs) and theirs[index].nbytes != call.nbytes else None
