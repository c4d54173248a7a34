"""Finds tensors of which two ranks hold the same part, with other values."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardcheck.data.topology import Topology
from shardcheck.data.trace import Sample, Start, Trace

Samples = Sequence[Mapping[str, Sample]]
"""Each rank's."""


@dataclass(frozen=True)
class Split:
    step: int
    """0 before the first step."""
    names: tuple[str, ...]
    ranks: tuple[int, int]


def first_split(trace: Trace) -> Split | None:
    if split := split_at_start(trace):
        return split
    splits = (
        _split(number, [step.weights for step in ranks])
        for number, ranks in enumerate(trace.steps, start=1)
    )
    return next(filter(None, splits), None)


def split_at_start(trace: Trace) -> Split | None:
    # Running statistics rightly differ by rank; a buffer that never changes is part of the model.
    changing = {name for ranks in trace.steps for step in ranks for name in step.changed_buffers}
    tensors: list[dict[str, Sample]] = [{} for _ in trace.ranks]
    for rank, held in enumerate(tensors):
        for start in trace.of_rank(rank, Start):
            constant = {n: b for n, b in start.buffers.items() if trace.steps and n not in changing}
            held.update({**start.weights, **constant, **held})
    return _split(0, tensors)


def _split(step: int, samples: Samples) -> Split | None:
    pairs = disagreeing(samples)
    return Split(step, tuple(pairs), next(iter(pairs.values()))) if pairs else None


def disagreeing(samples: Samples) -> dict[str, tuple[int, int]]:
    """For each such tensor, the first two ranks that disagree on it."""
    regions = [{name: sample.region for name, sample in held.items()} for held in samples]
    topology = Topology(range(len(samples)), regions)
    pairs: dict[str, tuple[int, int]] = {}
    for rank, held in enumerate(samples):
        for name, sample in held.items():
            first = topology.first_replica(name, rank)
            if sample.digest != samples[first][name].digest:
                pairs.setdefault(name, (first, rank))
    return pairs


def gap(left: Sample, right: Sample) -> float:
    """The largest difference among the sampled elements."""
    pairs = zip(array("d", left.values), array("d", right.values), strict=True)
    return max((abs(a - b) for a, b in pairs), default=0.0)
