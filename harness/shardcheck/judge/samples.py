"""Lines up what the ranks' data loaders gave, and measures how much of it they share."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardcheck.data.finding import Location
from shardcheck.data.samples import Epoch, Streamed
from shardcheck.judge.evidence import Evidence

# Where samples are drawn with replacement, a rank is as likely to repeat one of its own as one of
# another rank's. So this many of those before the first of these have a chance of 2 ** -16.
_BEYOND_CHANCE = 16
_FEWEST_DISTINCT = 4


@dataclass(frozen=True)
class Stream:
    """All that was seen of one rank's first pass over an iterable dataset."""

    location: Location | None
    workers: int
    is_split: bool
    batches: Sequence[Sequence[int]]

    @property
    def samples(self) -> list[int]:
        return list(itertools.chain.from_iterable(self.batches))

    def of_worker(self, worker: int) -> list[int]:
        """The workers take turns."""
        return list(itertools.chain.from_iterable(self.batches[worker :: self.workers]))


def knows_the_models(evidence: Evidence) -> bool:
    """Whether it is known which ranks work on one copy of the model, and may share a batch."""
    return bool(evidence.optimizer_steps and (evidence.replayed or not evidence.unmirrored))


def epochs(evidence: Evidence) -> list[list[dict[int, Epoch]]]:
    """For each dataset, the epochs that all of its readers began, each by rank."""
    found: dict[int, dict[int, list[Epoch]]] = {}
    for rank in range(evidence.fsdp.world_size):
        for epoch in evidence.fsdp.whole.of_rank(rank, Epoch):
            found.setdefault(epoch.dataset, {}).setdefault(rank, []).append(epoch)
    return [
        [dict(zip(ranks, each, strict=True)) for each in zip(*ranks.values(), strict=False)]
        for ranks in found.values()
    ]


def streams(evidence: Evidence) -> list[dict[int, Stream]]:
    """For each iterable dataset, its stream by rank."""
    found: dict[int, dict[int, list[Streamed]]] = {}
    for rank in range(evidence.fsdp.world_size):
        for part in evidence.fsdp.whole.of_rank(rank, Streamed):
            found.setdefault(part.dataset, {}).setdefault(rank, []).append(part)
    return [{rank: _joined(parts) for rank, parts in ranks.items()} for ranks in found.values()]


def _joined(parts: Sequence[Streamed]) -> Stream:
    batches = [batch for part in parts for batch in part.batches]
    return Stream(parts[0].location, parts[0].workers, parts[0].is_split, batches)


def share_a_model(evidence: Evidence, first: int, second: int) -> bool:
    batches = evidence.fsdp.topology.batches
    models = (model for each in evidence.replayed for model in each.models)
    return batches[first] == batches[second] or any({first, second} <= {*m} for m in models)


def rivals(evidence: Evidence, read: Mapping[int, Epoch | Stream]) -> Iterator[tuple[int, int]]:
    """The pairs of ranks that should have no sample in common."""
    steps = evidence.fsdp.steps[0]
    for first, second in itertools.combinations(read, 2):
        is_alike = are_alike(read[first].samples, read[second].samples)
        if is_alike and read[first].is_split:
            continue
        # Ranks that exchange activations may still each have a batch, as with experts.
        is_pipeline = not (steps[first].has_scalar_loss and steps[second].has_scalar_loss)
        has_one_batch = is_alike or is_pipeline or steps[first].inputs == steps[second].inputs
        if not (has_one_batch and share_a_model(evidence, first, second)):
            yield first, second


def are_alike(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether they have the same samples in the same order, as far as both go."""
    length = min(len(first), len(second))
    return first[:length] == second[:length] and len(set(first[:length])) >= _FEWEST_DISTINCT


def shared_beyond_chance(first: Sequence[int], second: Sequence[int]) -> int:
    """How many samples two sequences share, where either may repeat its own. 0 if few enough."""
    if are_alike(first, second):
        return min(len(first), len(second))
    ours: set[int] = set()
    theirs: set[int] = set()
    for one, other in zip(first, second, strict=False):
        if one in ours or other in theirs:
            break
        ours.add(one)
        theirs.add(other)
    shared = len(ours & theirs)
    return shared if shared >= _BEYOND_CHANCE else 0


def shared_in_an_epoch(by_rank: Mapping[int, Epoch], first: int, second: int) -> int:
    """How many samples two ranks share. 0 if that is padding, chance or the sampler's purpose."""
    one, other = by_rank[first], by_rank[second]
    if not (one.sampling and one.contents and one.contents == other.contents):
        return 0
    ours, theirs = one.samples, other.samples
    if one.sampling.repeats:
        # Unless it deals one order out to the ranks, they must at least draw apart.
        return len(ours) if one.sampling.ways == 1 and are_alike(ours, theirs) else 0
    positions = {sample: position for position, sample in enumerate(theirs)}
    if len(set(ours)) < len(ours) or len(positions) < len(theirs):
        return 0 if _is_padded(by_rank, first) else shared_beyond_chance(ours, theirs)
    shared = [(at, positions[sample]) for at, sample in enumerate(ours) if sample in positions]
    if are_alike(ours, theirs):
        return len(shared)
    last_batch = min(len(ours), len(theirs)) - one.batch_size
    is_at_the_end = all(max(pair) >= last_batch for pair in shared)
    # Repeated augmentation gives a sample to neighbouring ranks at once.
    is_repeated = all(abs(here - there) <= 1 for here, there in shared)
    return 0 if is_at_the_end or is_repeated or _is_padded(by_rank, first) else len(shared)


def _is_padded(by_rank: Mapping[int, Epoch], rank: int) -> bool:
    """Whether every sample is read, and the rest does not fill one more batch on each rank."""
    epoch = by_rank[rank]
    orders = {each.packed: each.samples for each in by_rank.values()}.values()
    distinct = len(set().union(*orders))
    extra = sum(map(len, orders)) - distinct
    is_covered = epoch.sampling is not None and distinct >= epoch.sampling.choices
    return is_covered and len(orders) > 1 and extra < len(orders) * epoch.batch_size
