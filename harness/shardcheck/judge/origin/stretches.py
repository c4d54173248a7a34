"""Cuts the trails of the two runs at the boundaries of a step, and pairs their parts."""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from shardcheck.data.trace import Trace
from shardcheck.data.trail import Boundary, Shard, Sketch, StoredWeights, Use
from shardcheck.judge.evidence import Evidence

Fact = TypeVar("Fact")
_Key = tuple[int, Boundary | None, int]
"""The step, the boundary at which a stretch ends, and how often that has come before in it."""


@dataclass(frozen=True)
class Stretch:
    """What each rank of the two runs recorded between two boundaries."""

    step: int
    ends_at: Boundary | None
    """None if the run ends first."""
    ours: Sequence[Sequence[object]]
    theirs: Sequence[Sequence[object]]

    def pairs(self, kind: type[Fact]) -> Iterator[tuple[int, Fact, Fact]]:
        """Each rank's facts of this kind, with the reference's, and their positions."""
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            both = zip(only(kind, ours), only(kind, theirs), strict=False)
            yield from ((position, *pair) for position, pair in enumerate(both))

    @property
    def end(self) -> StoredWeights | None:
        return next(only(StoredWeights, self.ours[0]), None)

    def uses(self, *actions: str, names: Collection[str] | None = None) -> list[Use]:
        """The reference's come first: FSDP may keep a write from reaching any parameter."""
        found = only(Use, chain(*self.theirs, *self.ours))
        wanted = (use for use in found if use.action in actions)
        return [use for use in wanted if names is None or not set(use.names).isdisjoint(names)]

    def weight_distances(self) -> dict[str, tuple[float, Sketch]]:
        """How far each stored weight is from the reference's, and the reference's sketch."""
        ours = [each.shards for each in only(StoredWeights, chain(*self.ours))]
        theirs = next(only(StoredWeights, self.theirs[0]), None)
        return distances(ours, theirs.shards) if theirs else {}


def only(kind: type[Fact], events: "Sequence[object] | Iterator[object]") -> Iterator[Fact]:
    return (event for event in events if isinstance(event, kind))


def distances(
    by_rank: Sequence[Mapping[str, Shard]], whole: Mapping[str, Shard]
) -> dict[str, tuple[float, Sketch]]:
    """For each tensor that the ranks' shards cover, the distance of its worst replica."""
    found = {}
    for name, (_, reference) in whole.items():
        replicas = assembled([held[name] for held in by_rank if name in held])
        if complete := [each for each in replicas if each.numel == reference.numel]:
            found[name] = max(each.distance(reference) for each in complete), reference
    return found


def assembled(shards: Sequence[Shard]) -> list[Sketch]:
    """The sketch of each replica of a tensor, from those of all ranks' shards."""
    holders: dict[object, list[Sketch]] = {}
    for region, sketch in shards:
        if sketch.numel:
            holders.setdefault(region, []).append(sketch)
    replicas = zip(*holders.values(), strict=False)
    return [functools.reduce(operator.add, parts) for parts in replicas]


def stretches_of(trail: Evidence) -> list[Stretch]:
    """In the order of the FSDP run's rank 0."""
    ours, theirs = _cut(trail.leader), _cut(trail.reference)
    return [
        Stretch(*key[:2], *([rank.get(key, []) for rank in run] for run in (ours, theirs)))
        for key in ours[0]
    ]


def _cut(trace: Trace) -> list[dict[_Key, list[object]]]:
    by_rank = []
    for log in trace.whole.ranks:
        stretches: dict[_Key, list[object]] = {}
        counts = Counter[tuple[int, Boundary]]()
        events: list[object] = []
        step = 1
        for event in log.events:
            events.append(event)
            if isinstance(event, StoredWeights):
                place = event.step, event.boundary
                stretches[*place, counts[place]], events = events, []
                counts[place] += 1
                step = event.step + (event.boundary == "close")
        stretches[step, None, 0] = events
        by_rank.append(stretches)
    return by_rank
