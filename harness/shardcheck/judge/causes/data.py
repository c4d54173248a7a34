"""Mistakes in what the ranks train on. Each may be meant, and so is a warning."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from shardcheck.data.finding import Location
from shardcheck.data.progress import RanDry
from shardcheck.data.quantities import counted
from shardcheck.data.samples import CallSite, DrawnBeforeLoading, Epoch, Noise
from shardcheck.judge import samples
from shardcheck.judge.cause import Diagnosis, cause
from shardcheck.judge.causes.gradients import same_batches
from shardcheck.judge.causes.tensor_parallel import unshared_batch
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, listed

_MOST_OF_AN_EPOCH = 0.9
# Fewer numbers than these could be equal by chance.
_FEWEST_IN_AN_ORDER = _FEWEST_IN_NOISE = 8


def has_checked_data(evidence: Evidence) -> bool:
    """Whether the `data` check can pass: it must have recognised the samples of a loader."""
    is_seen = any(epoch.contents for epoch in evidence.fsdp.whole.each(Epoch))
    return (is_seen or bool(samples.streams(evidence))) and _is_judged(evidence)


def _is_judged(evidence: Evidence) -> bool:
    """Not beside the two findings that already say that the batches are wrong."""
    is_reported = any(same_batches.rule(evidence)) or any(unshared_batch.rule(evidence))
    return samples.knows_the_models(evidence) and not is_reported


def _warning(message: str, location: Location | None, fix: str = "") -> Diagnosis:
    return Diagnosis("data", message, severity="warning", fix=fix, location=location)


@cause(
    "repeated-samples",
    mistake="Data-parallel ranks, or a loader's workers, read the same samples in one epoch: each "
    "shuffles with a seed of its own, or nothing splits the data. A warning.",
    evidence="The samplers of two ranks give the same indices of equal datasets, beyond padding. "
    "An iterable dataset gives equal samples.",
    fix="give the loader a DistributedSampler with this rank's data-parallel index, and the same "
    "seed and epoch on every rank.",
)
def repeated_samples(evidence: Evidence) -> Iterator[Diagnosis]:
    if _is_judged(evidence):
        yield from itertools.islice(_overlaps(evidence), 1)


def _overlaps(evidence: Evidence) -> Iterator[Diagnosis]:
    for epochs in samples.epochs(evidence):
        for number, by_rank in enumerate(epochs, start=1):
            for first, second in samples.rivals(evidence, by_rank):
                if shared := samples.shared_in_an_epoch(by_rank, first, second):
                    epoch = by_rank[first]
                    extent = f"{'' if epoch.is_whole else 'first '}{len(epoch.samples):,}"
                    yield _warning(
                        f"Ranks {first} and {second} train on the same samples\n"
                        f"In epoch {number} of the loader{at(epoch.location)}, {shared:,} of rank "
                        f"{first}'s {extent} samples also go to rank {second}.",
                        epoch.location,
                        _fix_for_overlap(epoch, by_rank[second], number),
                    )
    for streams in samples.streams(evidence):
        yield from _overlapping_streams(evidence, streams)


def _fix_for_overlap(one: Epoch, other: Epoch, number: int) -> str:
    if not (one.sampling and other.sampling):
        return ""
    if one.sampling.repeats:
        return "give the sampler a generator with another seed on each data-parallel rank."
    if one.sampling.ways == 1:
        return ""
    if one.sampling.choices_digest != other.sampling.choices_digest:
        return "choose the same subset on every rank, as by giving random_split a seeded generator."
    if one.packed == other.packed:
        return "give the sampler this rank's data-parallel index as its rank."
    if number > 1:
        return "call set_epoch with the same number on every rank."
    return "give the sampler the same seed, epoch and number of replicas on every rank."


def _overlapping_streams(
    evidence: Evidence, streams: Mapping[int, samples.Stream]
) -> Iterator[Diagnosis]:
    for first, second in samples.rivals(evidence, streams):
        stream = streams[first]
        if shared := samples.shared_beyond_chance(stream.samples, streams[second].samples):
            yield _warning(
                f"Ranks {first} and {second} train on the same samples\n"
                f"The iterable dataset{at(stream.location)} gave both of them "
                f"{counted(shared, 'equal sample')}.",
                stream.location,
                "split the stream by data-parallel rank, before each rank shuffles it.",
            )
    for stream in streams.values():
        if stream.workers > 1 and samples.shared_beyond_chance(*map(stream.of_worker, (0, 1))):
            yield _warning(
                "A loader's workers give the same samples\n"
                f"Each of the {stream.workers} workers{at(stream.location)} reads its own copy of "
                "the iterable dataset.",
                stream.location,
                "split the stream by worker too, with torch.utils.data.get_worker_info().",
            )


@cause(
    "dropped-samples",
    mistake="The data is split over the ranks twice, as by a DistributedSampler on a dataset that "
    "is one rank's part already, or in a loader that accelerate prepares. Each epoch leaves most "
    "samples out. A warning.",
    evidence="The samplers split a dataset into more parts than there are ranks that read it, and "
    "together give fewer samples than it has.",
    fix="split the data once, into one part for each data-parallel rank. accelerate, Trainer and "
    "Lightning split it themselves, so give them the whole dataset and no DistributedSampler.",
)
def dropped_samples(evidence: Evidence) -> Iterator[Diagnosis]:
    if _is_judged(evidence) and evidence.fsdp.finished and not any(_overlaps(evidence)):
        found = (_left_out(evidence, list(each[0].values())) for each in samples.epochs(evidence))
        yield from itertools.islice(filter(None, found), 1)


def _left_out(evidence: Evidence, ranks: Sequence[Epoch]) -> Diagnosis | None:
    first = ranks[0]
    if not (first.sampling and all(each.sampling and each.length for each in ranks)):
        return None
    # Random data differs by rank without being a part of anything.
    is_made_up = _drew_apart(evidence) or any(not e.contents or e.contents.is_drawn for e in ranks)
    if is_made_up and len({each.contents for each in ranks}) > 1:
        readers = ranks
    else:
        readers = [each for each in ranks if _choices(each) == _choices(first)]
    lengths = {each.packed: each.length or 0 for each in readers}
    read, choices, ways = sum(lengths.values()), first.sampling.choices, first.sampling.ways
    if ways <= len(lengths) or read >= _MOST_OF_AN_EPOCH * choices:
        return None
    if len(readers) < len(ranks):
        how = f"The ranks hold different data, and the sampler{at(first.location)} splits it again"
        whose = "a rank's"
    else:
        how = f"The loader{at(first.location)} splits them {ways} ways"
        how, whose = f"{how}, of which the ranks read {len(lengths)}", "the"
    headline = f"An epoch trains on only {read:,} of {whose} {choices:,} samples"
    return _warning(f"{headline}\n{how}.", first.location)


def _choices(epoch: Epoch) -> object:
    """Equal for ranks that pick from the same samples."""
    return epoch.contents, epoch.sampling and epoch.sampling.choices_digest


def _drew_apart(evidence: Evidence) -> bool:
    """Whether the ranks drew different values before they loaded data, or may have."""
    ranks = range(evidence.reference.world_size)
    facts = [evidence.reference.whole.of_rank(rank, DrawnBeforeLoading) for rank in ranks]
    return len({each[-1] for each in facts if each}) != 1


@cause(
    "repeated-order",
    mistake="A sampler that shuffles gives the same order in every epoch, as a DistributedSampler "
    "does without `set_epoch`. Each rank then sees the same batches again and again. A warning.",
    evidence="The sampler draws random numbers, and its first epochs have the same indices.",
    fix="call sampler.set_epoch(epoch) before each epoch, and do not give the sampler's generator "
    "the same seed again.",
)
def repeated_order(evidence: Evidence) -> Iterator[Diagnosis]:
    for epochs in samples.epochs(evidence) if _is_judged(evidence) else ():
        if all(_has_one_order([each[rank] for each in epochs]) for rank in epochs[0]):
            location = next(iter(epochs[-1].values())).location
            if sum(len(each.samples) for each in epochs[0].values()) >= _FEWEST_IN_AN_ORDER:
                yield _warning(
                    "Every epoch has the same order\n"
                    f"The sampler{at(location)} shuffles, but epochs "
                    f"{listed(range(1, len(epochs) + 1))} get the same batches.",
                    location,
                )
                return


def _has_one_order(epochs: Sequence[Epoch]) -> bool:
    first, *later = epochs
    # Passes at different lines may be parts of one epoch.
    has_looped = len({each.location for each in epochs}) < len(epochs)
    is_stuck = first.sampling is not None and first.sampling.shuffles and not first.may_move_on
    return (
        has_looped and is_stuck and all(samples.are_alike(first.samples, e.samples) for e in later)
    )


@cause(
    "uneven-epochs",
    mistake="The ranks have different numbers of batches in an epoch. One leaves the loop while "
    "the others wait for it in a collective, and the job hangs. A warning, as it is foreseen and "
    "not seen.",
    evidence="The samplers' epochs differ in length, and nothing else can end the loop over them.",
    fix="give every rank the same number of batches: pad or trim the data, as DistributedSampler "
    "does, or stop at the smallest number.",
)
def uneven_epochs(evidence: Evidence) -> Iterator[Diagnosis]:
    # If the run got to the end of the epoch, the hang itself is reported.
    if not (_is_judged(evidence) and evidence.fsdp.finished):
        return
    for by_rank in itertools.chain.from_iterable(samples.epochs(evidence)):
        counts = {r: e.batches for r, e in by_rank.items() if e.batches and e.is_read_to_the_end}
        if len(set(counts.values())) > 1:
            short, long = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
            yield _warning(
                "The ranks' epochs differ in length, so the job will hang\n"
                f"The loop{at(by_rank[short].location)} ends after {counts[short]:,} batches on "
                f"rank {short}, and after {counts[long]:,} on rank {long}.",
                by_rank[short].location,
            )
            return
    yield from _uneven_evaluations(evidence)


def _uneven_evaluations(evidence: Evidence) -> Iterator[Diagnosis]:
    """Winding down has cut them to one length. FSDP gathers weights for each of their batches."""
    run = evidence.fsdp.whole
    by_rank = (run.of_rank(rank, RanDry) for rank in range(run.world_size))
    for cuts in zip(*by_rank, strict=False) if evidence.layout.units else ():
        counts = [each.batches or 0 for each in cuts]
        is_judged = all(each.would_be_read_whole and not each.is_training for each in cuts)
        if is_judged and len({each.location for each in cuts}) == 1 and len(set(counts)) > 1:
            yield _warning(
                "The ranks evaluate on different numbers of batches, so the job will hang\n"
                f"The loop{at(cuts[0].location)} has {listed(f'{n:,}' for n in counts)}.",
                cuts[0].location,
            )
            return


@cause(
    "same-noise",
    mistake="All ranks keep one seed, and so draw the same noise or timesteps for their different "
    "samples. More ranks then add no new noise. A warning.",
    evidence="In several steps, a line of the user's code draws the same values on two "
    "data-parallel ranks, and they reach the loss. Masks, orders and single numbers do not count.",
    fix="once the model is built, seed each data-parallel rank differently, as in "
    "torch.manual_seed(seed + dp_rank); the same goes for NumPy.",
)
def same_noise(evidence: Evidence) -> Iterator[Diagnosis]:
    ranks = range(evidence.reference.world_size) if _is_judged(evidence) else ()
    drawn = {rank: _noise_by_call(evidence, rank) for rank in ranks}
    for first, second in itertools.combinations(ranks, 2):
        calls = [call for call, ours in drawn[first].items() if ours == drawn[second].get(call)]
        lines = sorted(
            {call.location for call in calls if _is_telling(drawn[first][call])}, key=str
        )
        if lines and not samples.share_a_model(evidence, first, second):
            yield _warning(
                f"Ranks {first} and {second} draw the same noise\n"
                f"The random numbers from {listed(lines)} go into the loss, and are equal on both "
                "in each step.",
                lines[0],
            )
            return


def _noise_by_call(evidence: Evidence, rank: int) -> dict[CallSite, set[Noise]]:
    found: dict[CallSite, set[Noise]] = {}
    for noise in evidence.reference.whole.of_rank(rank, Noise):
        found.setdefault(noise.call, set()).add(noise)
    return found


def _is_telling(draws: set[Noise]) -> bool:
    """What never changes is a constant, however it is made."""
    return len(draws) > 1 and sum(each.numel for each in draws) >= _FEWEST_IN_NOISE
