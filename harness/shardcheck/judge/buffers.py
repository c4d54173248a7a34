"""Compares the buffers that training changes, between the ranks and with the reference."""

import math
from collections import defaultdict
from dataclasses import dataclass

from shardcheck.data.facts import DrawnBuffers
from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import Fingerprint
from shardcheck.data.state import BuffersUsed, ChangedBuffer
from shardcheck.data.trace import Start, Trace
from shardcheck.judge.agreement import first_split, matching_steps, parting, to_the_end
from shardcheck.judge.evidence import Evidence

# Buffers are not taken over at each step as weights are, so their rounding adds up.
_ROUNDINGS = 4

History = dict[int, dict[int, ChangedBuffer]]
"""By step, and then by rank."""


@dataclass(frozen=True)
class Drift:
    name: str
    step: int
    ranks: tuple[int, int]
    location: Location | None


@dataclass(frozen=True)
class WrongBuffers:
    names: tuple[str, ...]
    step: int
    rank: int
    is_used: bool


def drifting_buffers(evidence: Evidence) -> list[Drift]:
    """Those of which ranks that began alike go on to compute with different values."""
    # Ranks with other weights, or other parts of the model, have other buffers too.
    if (evidence.unmirrored and evidence.is_model_parallel) or first_split(evidence.fsdp):
        return []
    reference = evidence.reference.whole
    reads: dict[str, dict[int, dict[int, frozenset[int]]]] = defaultdict(dict)
    locations: dict[str, Location | None] = {}
    for rank in range(reference.world_size):
        for used in reference.of_rank(rank, BuffersUsed):
            locations = {**used.locations, **locations}
            for name, digests in used.digests.items():
                reads[name].setdefault(used.step, {})[rank] = digests
    histories = _histories(evidence.fsdp.whole)
    drawn = set[str]().union(*(fact.names for fact in evidence.fsdp.each(DrawnBuffers)))
    found = []
    for name in [name for name in reads if name in histories]:
        history = histories[name]
        facts = [fact for ranks in history.values() for fact in ranks.values()]
        began_alike = len({fact.first for fact in facts}) == 1 or name in drawn
        # A rank that never changes its buffer does not trace what it reads.
        changing = set[int]().union(*history.values())
        idle = {rank: frozenset[int]() for rank in _holders(reference, name) - changing}
        after = {step: {r: each.digest for r, each in history[step].items()} for step in history}
        is_apart = idle or parting(after)
        split = parting(
            {step: dict(sorted((by_rank | idle).items())) for step, by_rank in reads[name].items()}
        )
        if split and is_apart and began_alike and not _is_a_cache(history):
            found.append(Drift(name, *split, locations[name]))
    return sorted(found, key=lambda each: (each.step, each.name))


def _holders(trace: Trace, name: str) -> set[int]:
    starts = {rank: trace.of_rank(rank, Start) for rank in range(trace.world_size)}
    return {rank for rank in starts if any(name in start.buffers for start in starts[rank])}


def _is_a_cache(history: History) -> bool:
    """A cache has the size of a rank's input, or is rebuilt when an input asks for it."""
    facts = [fact for ranks in history.values() for fact in ranks.values()]
    if len({each.shape for fact in facts for each in (fact.start, fact.fingerprint)}) > 1:
        return True
    digests = [ranks[min(ranks)].digest for ranks in history.values()]
    changes_seldom = len(set(digests)) < 0.75 * len(digests)
    return changes_seldom and not all(fact.is_kept for fact in facts)


def wrong_buffers(evidence: Evidence) -> WrongBuffers | None:
    """The first buffers to leave the reference's while the weights have not."""
    evidence = to_the_end(evidence)
    ours, theirs = _histories(evidence.fsdp), _histories(evidence.reference)
    used = set[str]().union(*(fact.digests for fact in evidence.reference.each(BuffersUsed)))
    names = sorted(ours.keys() | theirs.keys())
    for step in range(1, matching_steps(evidence) + 1) if names else ():
        for rank, taken in enumerate(evidence.fsdp.steps[step - 1]):
            pairs = {name: _pair(ours.get(name), theirs.get(name), step, rank) for name in names}
            wrong = [
                n for n, pair in pairs.items() if pair and _differ(*pair, taken.loss_noise, step)
            ]
            if wrong:
                first = evidence.divergence
                # A buffer that only FSDP changes was not traced, and shows in the next gradient.
                is_next = first is not None and first.step == step + 1
                matters = any(name in used or (is_next and name not in theirs) for name in wrong)
                return WrongBuffers(tuple(wrong), step, rank, matters)
    return None


def _pair(
    ours: History | None, theirs: History | None, step: int, rank: int
) -> tuple[Fingerprint, Fingerprint] | None:
    """A buffer in the two runs. One that a run never changes is as it began."""
    mine, reference = ((run or {}).get(step, {}).get(rank) for run in (ours, theirs))
    if mine and reference:
        return (mine.fingerprint, reference.fingerprint) if mine.first == reference.first else None
    if mine and not theirs:
        return mine.fingerprint, mine.start
    return (reference.start, reference.fingerprint) if reference and not ours else None


def _differ(ours: Fingerprint, theirs: Fingerprint, noise: float, steps: int) -> bool:
    """A buffer of another shape holds a shard, and one that is not finite equals nothing."""
    if ours.shape != theirs.shape or not math.isfinite(theirs.squares):
        return False
    rounding = max(noise, ours.epsilon, theirs.epsilon)
    return not ours.is_close(theirs, _ROUNDINGS * rounding * math.sqrt(steps))


def _histories(trace: Trace) -> dict[str, History]:
    found: dict[str, History] = defaultdict(dict)
    for rank in range(trace.world_size):
        for fact in trace.of_rank(rank, ChangedBuffer):
            found[fact.name].setdefault(fact.step, {})[rank] = fact
    return dict(found)
