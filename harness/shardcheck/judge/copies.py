"""Compares the two runs' copies of the weights, such as their moving averages.

The runs' copies need not start alike: the reference takes over the first weights, but not a copy
that was made of them before. While the weights match, any average of them only shrinks such a
difference by some factor. What is left beyond that is a fault.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from shardcheck.data.fingerprints import Fingerprint
from shardcheck.data.state import Copy
from shardcheck.data.trace import Start, Trace
from shardcheck.judge.agreement import matching_steps, to_the_end
from shardcheck.judge.evidence import Evidence

# An update of an average rounds up to three times, in each of the two runs.
_ROUNDINGS = 4

Kind = Literal["still", "partial", "other"]
ByStep = dict[int, Fingerprint]
"""One part of a copy on one rank, by step."""


@dataclass(frozen=True)
class WrongCopy:
    holder: str
    kind: Kind
    """It never changes, it lacks some ranks' shards, or it changes in another way."""
    names: tuple[str, ...]
    step: int
    ranks: tuple[int, ...]
    """Those at fault, unless all are."""


@dataclass(frozen=True)
class _Fault:
    step: int
    name: str
    rank: int
    kind: Kind


@dataclass
class _Held:
    """One holder on one rank."""

    parts: dict[str, ByStep]
    made_at: int | None
    """The step in which it was made from the weights, unless that was before the first."""
    is_recognised: bool = False
    is_whole: bool = True

    @property
    def moves(self) -> bool:
        return not all(map(_is_still, self.parts.values()))


def wrong_copies(evidence: Evidence) -> list[WrongCopy]:
    """The earliest first."""
    if not evidence.reference.whole.first(Copy):
        return []
    evidence = to_the_end(evidence)
    last = matching_steps(evidence)
    ours, theirs = _holders(evidence.fsdp, last), _holders(evidence.reference, last)
    paired = [name for name in ours if any(each.is_recognised for each in theirs[name].values())]
    comparer = _Comparer(evidence, [(ours[name], theirs[name]) for name in paired])
    found = []
    for holder in paired:
        if faults := comparer.faults(ours[holder], theirs[holder]):
            kinds = {each.kind for each in faults}
            kind = kinds.pop() if len(kinds) == 1 else "other"
            names = tuple(dict.fromkeys(each.name for each in faults))
            ranks = tuple(sorted({each.rank for each in faults}))
            if len(ranks) == len(ours[holder]) and kind != "partial":
                ranks = ()
            found.append(WrongCopy(holder, kind, names, min(f.step for f in faults), ranks))
    return sorted(found, key=lambda each: each.step)


def called_copies(evidence: Evidence) -> tuple[str, ...]:
    """The first weights to go wrong, if they are an untrained copy, as a teacher's are."""
    first = evidence.divergence
    trained = evidence.in_use | evidence.in_optimizer
    if first is None or first.is_of_gradients or not trained.isdisjoint(first.names):
        return ()
    if not any(each.size for each in first.differences.values()):  # Only FSDP changes them.
        return ()
    shapes = {each.shape for name, each in evidence.layout.parameters.items() if name in trained}
    parameters = [evidence.layout.parameters.get(name) for name in first.names]
    weights = {
        n: each for s in evidence.reference.of_rank(0, Start) for n, each in s.weights.items()
    }
    originals = {weights[name].digest for name in trained if name in weights}
    is_copied = any(weights[name].digest in originals for name in first.names if name in weights)
    is_alike = len(parameters) > 1 and all(each and each.shape in shapes for each in parameters)
    return first.names if is_copied or is_alike else ()


def _holders(trace: Trace, last: int) -> dict[str, dict[int, _Held]]:
    """By the holder's name, and then by rank."""
    found: dict[str, dict[int, _Held]] = defaultdict(dict)
    for rank in range(trace.world_size):
        for copy in trace.of_rank(rank, Copy):
            if copy.step <= last:
                blank = _Held({}, copy.step if copy.is_new else None)
                held = found[copy.holder].setdefault(rank, blank)
                held.is_recognised |= copy.is_recognised
                held.is_whole &= copy.is_whole
                for name, part in copy.parts.items():
                    held.parts.setdefault(name, {})[copy.step] = part
    return found


class _Comparer:
    def __init__(
        self, evidence: Evidence, pairs: list[tuple[dict[int, _Held], dict[int, _Held]]]
    ) -> None:
        self._shards = min((unit.settings.shards for unit in evidence.layout.units), default=1)
        # A copy is updated before the reference takes over the rounding of that step's weights.
        self._noise: dict[int, float] = defaultdict(float)
        start_alike = all(_start_alike(*pair) for pair in pairs)
        for each in evidence.comparisons:
            if each.point == "update" and each.differences:
                self._noise[each.step] = max(d.distance for d in each.differences.values())
            start_alike &= each.point != "start" or not each.differences
        self._new_copies_match = start_alike

    def faults(self, ours: Mapping[int, _Held], theirs: Mapping[int, _Held]) -> list[_Fault]:
        """A program may keep its copy up on one rank only, so one right version is enough."""
        versions = [rank for rank in theirs if theirs[rank].moves] or list(theirs)
        if all(held.is_whole for held in ours.values()):
            found = [self._against({r: ours[r]}, theirs[r]) for r in versions if r in ours]
            return list(chain.from_iterable(found)) if all(found) else []
        found = [self._against(ours, theirs[rank]) for rank in versions]
        if all(found):
            return found[0]
        if len(ours) >= self._shards or ours.keys() != theirs.keys():
            return []
        # Too few ranks keep it for their shards to make up the weights.
        parts = theirs[versions[0]].parts
        moving = [name for name in parts if not _is_still(parts[name])]
        return [_Fault(max(min(parts[n]), 1), n, rank, "partial") for n in moving for rank in ours]

    def _against(self, ours: Mapping[int, _Held], theirs: _Held) -> list[_Fault]:
        faults = []
        for name, reference in theirs.parts.items():
            replicas: dict[Hashable, list[_Fault | None]] = defaultdict(list)
            for rank, held in ours.items():
                if history := held.parts.get(name):
                    is_new = held.made_at is not None and held.made_at == theirs.made_at
                    found = self._compare(history, reference, is_new and self._new_copies_match)
                    region = next(iter(history.values())).region
                    replicas[region].append(found and _Fault(found[0], name, rank, found[1]))
            faults += [each[0] for each in replicas.values() if each[0] and all(each)]
        return faults

    def _compare(self, ours: ByStep, theirs: ByStep, is_new: bool) -> tuple[int, Kind] | None:
        """The first step after which they differ, and how."""
        steps = [s for s in ours if s in theirs and _are_comparable(ours[s], theirs[s])]
        if all(ours[step].packed == theirs[step].packed for step in steps):
            return None
        held = _held_positions(ours)
        is_still = len(steps) > 1 and _is_still(ours) and not _is_still(theirs)
        before, previous = ([0.0] * len(held), steps[0] - 1) if is_new else (None, 0)
        for step in steps:
            mine, reference = ours[step].values, theirs[step].values
            gaps = [mine[at] - reference[at] for at in held]
            size = max((max(abs(mine[at]), abs(reference[at])) for at in held), default=0.0)
            if not all(map(math.isfinite, reference)):
                return None
            if before is not None:
                between = range(previous + 1, step + 1)
                allowed = _ROUNDINGS * ours[step].epsilon * size * len(between)
                allowed += sum(self._noise[each] for each in between)
                if is_still and not any(before):
                    allowed = 0.0  # Rounding does not keep every element exactly as it was.
                if _exceed(_beyond_a_multiple(gaps, before), allowed):
                    return step, "still" if is_still else "other"
            before, previous = gaps, step
        return None


def _start_alike(ours: Mapping[int, _Held], theirs: Mapping[int, _Held]) -> bool:
    for rank in ours.keys() & theirs.keys():
        for name in ours[rank].parts.keys() & theirs[rank].parts.keys():
            mine, reference = ours[rank].parts[name].get(0), theirs[rank].parts[name].get(0)
            if mine and reference:
                pairs = zip(mine.values, reference.values, strict=True)
                if any(a and a != b for a, b in pairs):
                    return False
    return True


def _are_comparable(ours: Fingerprint, theirs: Fingerprint) -> bool:
    return theirs.is_whole and (ours.shape, ours.epsilon) == (theirs.shape, theirs.epsilon)


def _is_still(history: ByStep) -> bool:
    return len({(part.packed, part.squares) for part in history.values()}) == 1


def _held_positions(history: ByStep) -> list[int]:
    """A fingerprint has zeros outside its region."""
    columns = zip(*(part.values for part in history.values()), strict=True)
    is_whole = all(part.is_whole for part in history.values())
    return [at for at, column in enumerate(columns) if is_whole or any(column)]


def _beyond_a_multiple(gaps: list[float], before: list[float]) -> list[float]:
    squares = sum(each * each for each in before)
    factor = sum(a * b for a, b in zip(gaps, before, strict=True)) / squares if squares else 0.0
    return [now - factor * then for now, then in zip(gaps, before, strict=True)]


def _exceed(gaps: list[float], allowed: float) -> bool:
    """A last bit may tip the rounding of a lone element, so it takes a quarter of them."""
    beyond = {gap for gap in gaps if not abs(gap) <= allowed}
    return len(beyond) > 1 and sum(not abs(gap) <= allowed for gap in gaps) >= len(gaps) / 4
