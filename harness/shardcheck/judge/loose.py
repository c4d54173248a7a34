"""Compares the ranks' copies of the tensors that only an optimizer holds."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from shardcheck.data.finding import Location, Severity
from shardcheck.data.state import LooseTensor
from shardcheck.data.trace import Start
from shardcheck.judge.agreement import parting
from shardcheck.judge.evidence import Evidence

History = dict[int, dict[int, LooseTensor]]
"""By step, and then by rank."""


@dataclass(frozen=True)
class Apart:
    name: str
    location: Location | None
    step: int
    """0 if the copies never were alike."""
    ranks: tuple[int, int]
    severity: Severity


def loose_tensors_apart(evidence: Evidence) -> list[Apart]:
    """Those whose copies differ between ranks for good, and do not seem meant to."""
    trace = evidence.fsdp.whole
    histories: dict[Hashable, History] = defaultdict(dict)
    for rank in range(trace.world_size):
        # Each stage of a pipeline has tensors of its own.
        stage = frozenset(
            name for start in trace.of_rank(rank, Start)[:1] for name in start.weights
        )
        for fact in trace.of_rank(rank, LooseTensor):
            histories[stage, fact.key].setdefault(fact.step, {})[rank] = fact
    found = []
    for history in histories.values():
        split = parting({s: {r: each.digest for r, each in history[s].items()} for s in history})
        # A tensor that lasts for one step only belongs to that step's batch.
        is_lasting = len(history) > 1 or len(trace.steps) == 1
        if split and is_lasting and (severity := _severity(evidence, history)):
            step, ranks = split
            fact = history[step][ranks[0]]
            step = step if _began_alike(history) else 0
            found.append(Apart(fact.name, fact.location, step, ranks, severity))
    return found


def _began_alike(history: History) -> bool:
    return len({fact.first for ranks in history.values() for fact in ranks.values()}) == 1


def _severity(evidence: Evidence, history: History) -> Severity | None:
    """None for a tensor that is each rank's own."""
    facts = [fact for ranks in history.values() for fact in ranks.values()]
    if all(len({fact.gradient for fact in ranks.values()}) == 1 for ranks in history.values()):
        return "error"  # The program averages the gradient, so it means one tensor.
    per_sample = sum(fact.is_per_sample for fact in facts) / len(facts)
    may_be_a_shard = evidence.unmirrored is not None and evidence.is_model_parallel
    if _began_alike(history):
        if per_sample > 0.9:
            return None
        return "warning" if per_sample > 0.1 or may_be_a_shard else "error"
    # Ranks that share a seed give a tensor different values only on purpose.
    is_unseeded = len({fact.seed for fact in facts}) > 1
    return "warning" if is_unseeded and not (per_sample or may_be_a_shard) else None
