"""Finds replicas that disagree: two ranks hold the same part of a tensor, with different values."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from shardcheck.data.facts import DrawnBuffers, RanksOwnBuffers
from shardcheck.data.topology import Topology
from shardcheck.data.trace import Sample, Start, Trace
from shardcheck.judge.evidence import Evidence


@dataclass(frozen=True)
class Split:
    """The tensors whose replicas disagree after one step."""

    step: int
    """0 before the first step."""
    names: tuple[str, ...]
    ranks: tuple[int, int]
    """Two ranks that disagree on the first of `names`."""


def first_split(trace: Trace) -> Split | None:
    if split := split_at_start(trace):
        return split
    for number, ranks in enumerate(trace.steps, start=1):
        if split := split_in(number, [step.weights for step in ranks]):
            return split
    return None


def split_at_start(trace: Trace) -> Split | None:
    """Compares the first weights, and the buffers that should be the same on all ranks."""
    # Running statistics rightly differ by rank. Without a step, any buffer could be such a one.
    free = set[str]().union(*(step.changed_buffers for step in trace.rank_steps))
    free |= _ranks_own_buffers(trace)
    tensors: list[dict[str, Sample]] = [{} for _ in trace.ranks]
    for rank, held in enumerate(tensors):
        for start in trace.of_rank(rank, Start):
            constant = {n: b for n, b in start.buffers.items() if trace.steps and n not in free}
            for name, sample in {**start.weights, **constant}.items():
                held.setdefault(name, sample)
    return split_in(0, tensors)


def _ranks_own_buffers(trace: Trace) -> set[str]:
    """All holders must say so: zeros on one rank may be state that only another has loaded."""
    own, state = set[str](), set[str]()
    for rank in range(trace.world_size):
        named = set[str]().union(*(fact.names for fact in trace.of_rank(rank, RanksOwnBuffers)))
        held = set[str]().union(*(start.buffers for start in trace.of_rank(rank, Start)))
        own |= named
        state |= held - named
    return own.difference(state, *(fact.names for fact in trace.each(DrawnBuffers)))


def split_in(step: int, samples: Sequence[Mapping[str, Sample]]) -> Split | None:
    """`samples` has each rank's tensors after that step, by FQN."""
    regions = [{name: sample.region for name, sample in held.items()} for held in samples]
    topology = Topology(range(len(samples)), regions)
    pairs: dict[str, tuple[int, int]] = {}
    for rank, held in enumerate(samples):
        for name, sample in held.items():
            first = topology.first_replica(name, rank)
            if sample.digest != samples[first][name].digest:
                pairs.setdefault(name, (first, rank))
    return Split(step, tuple(pairs), next(iter(pairs.values()))) if pairs else None


def parting(values: Mapping[int, Mapping[int, Hashable]]) -> tuple[int, tuple[int, int]] | None:
    """The step at which two ranks' `values`, by step and rank, come apart, and those ranks.

    None if they meet again, as when the program averages them every few steps.
    """
    found = None
    for step in sorted(values):
        (first, value), *others = values[step].items()
        other = next((rank for rank, each in others if each != value), None)
        if other is not None:
            found = found or (step, (first, other))
        elif found and others:
            return None
    return found


def to_the_end(evidence: Evidence) -> Evidence:
    """With the steps of winding down, but for the last, which has the script's closing lines."""
    last = min(len(evidence.fsdp.whole.steps), len(evidence.reference.whole.steps)) - 1
    return evidence.through(last) if last > len(evidence.fsdp.steps) else evidence


def matching_steps(evidence: Evidence) -> int:
    """For how many steps the two runs are known to have had the same weights."""
    compared = [each.step for each in evidence.comparisons if each.point == "update"]
    last = min(max(compared, default=0), len(evidence.fsdp.steps))
    return min(last, evidence.divergence.step - 1) if evidence.divergence else last


def largest_gap(left: Sample, right: Sample) -> float:
    """The largest difference among the sampled elements."""
    pairs = zip(array("d", left.values), array("d", right.values), strict=True)
    return max((abs(a - b) for a, b in pairs), default=0.0)
