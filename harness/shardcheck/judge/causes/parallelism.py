"""Mistakes that the tape shows, in jobs where ranks hold different parts of the model or not."""

import math
from collections.abc import Iterator, Sequence

from shardcheck.data.facts import FirstSamples
from shardcheck.data.gradients import Passage, Replayed
from shardcheck.judge.cause import GRADIENTS, TRAINING, Diagnosis, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, listed, subject
from shardcheck.judge.true_gradient import first_wrong, has_diverged, how_wrong

# What the backward of each collective must do.
_ADJOINTS = {
    "all_gather": "sum the gradient over the ranks before it keeps this rank's slice",
    "all_reduce": "all-reduce the gradient, unless all ranks go on to compute the very same",
    "all_to_all": "send the gradient back with the split sizes exchanged",
    "reduce_scatter": "all-gather the gradient",
}
# Ranks that clip by one all-reduced norm have the very same factor.
_SAME_FACTOR = 1e-5
_DIFFERENTIABLE = "use the collective of torch.distributed.nn.functional, which carries gradients."


@cause(
    "lost-gradient",
    mistake="Activations pass through a collective whose backward is missing or wrong. The "
    "functions of `torch.distributed` have none, so what a tensor adds to other ranks' losses is "
    "lost. A warning if the gradient simply stops there, which may be meant.",
    evidence="The gradient is not the true one for exactly those parameters that lie before the "
    "collective.",
    fix=_DIFFERENTIABLE,
)
def lost_gradient(evidence: Evidence) -> Iterator[Diagnosis]:
    if (replayed := first_wrong(evidence)) is None:
        yield from _stopped_gradient(evidence)
        return
    if (
        has_diverged(evidence, replayed.step)
        or _summed_replicas(replayed)
        or any(unshared_batches(evidence))
    ):
        return
    clear = {name for name, fit in replayed.fits.items() if fit.size > fit.tolerance}
    wrong = set(replayed.wrong)
    fitting = [p for p in replayed.passages if p.parameters & clear <= wrong <= p.parameters]
    if not fitting:
        yield from _unsummed_input_gradient(evidence, replayed)
    elif len(fitting) == 1:  # Of several, any one may be at fault.
        (passage,), name = fitting, replayed.wrong[0]
        yield Diagnosis(
            "true-gradient",
            f"The gradient goes wrong at the {passage.operation}{at(passage.location)}\n"
            f"{subject(replayed.wrong, 'lies', 'lie')} before it. "
            f"That of {name} {how_wrong(replayed, name)}.",
            replayed.wrong,
            explains=TRAINING,
            fix=_fix_for(evidence, passage, replayed.step),
            step=replayed.step,
            location=passage.location,
        )


def _unsummed_input_gradient(evidence: Evidence, replayed: Replayed) -> Iterator[Diagnosis]:
    """Ranks that compute one loss give their copies of a parameter different gradients."""
    pairs = [*replayed.unsynchronised, *((e.first, e.second) for e in replayed.lookalikes)]
    losses = [step.loss for step in evidence.fsdp.steps[replayed.step - 1]]
    copies = {first[1] for first, second in pairs if losses[first[0]] == losses[second[0]]}
    # If only declared replicas are wrong, it is their own gradient that needs the sum.
    if not copies or {first[1] for first, _ in replayed.unsynchronised} >= set(replayed.wrong):
        return
    names = [name for name in replayed.fits if name in copies or name in replayed.wrong]
    around = [each for each in replayed.passages if each.parameters.issuperset(names)]
    if passage := min(around, key=lambda each: len(each.parameters), default=None):
        yield Diagnosis(
            "true-gradient",
            f"Each rank passes back only its own part of the gradient, to {subject(names)}\n"
            f"The ranks compute one loss. The sharded layer before the {passage.operation}"
            f"{at(passage.location)} has a replicated input, whose gradient nothing sums.",
            names,
            explains=TRAINING,
            fix="pass that input through a Function whose backward all-reduces the gradient.",
            step=replayed.step,
            location=passage.location,
        )


def _fix_for(evidence: Evidence, passage: Passage, step: int) -> str:
    ranks = evidence.fsdp.steps[step - 1]
    has_one_batch = ranks[0].inputs is not None and ranks[0].inputs == ranks[-1].inputs
    if passage.operation == "all_reduce" and has_one_batch and ranks[0].loss != ranks[-1].loss:
        return (
            "the ranks have one batch and different losses. Make them compute the same after "
            "the all-reduce, with equal weights and one seed for dropout."
        )
    backward = f"the backward of {passage.function}" if passage.function else "its backward"
    adjoint = _ADJOINTS.get(passage.operation, "send the gradient back the way it came")
    return f"{backward} must {adjoint}."


def _stopped_gradient(evidence: Evidence) -> Iterator[Diagnosis]:
    for replayed in evidence.replayed:
        for passage in replayed.passages:
            if passage.is_dropped and passage.parameters:
                names = [name for name in replayed.fits if name in passage.parameters]
                yield Diagnosis(
                    "true-gradient",
                    f"No gradient comes back through the {passage.operation}{at(passage.location)}"
                    f"\nWhat {subject(names or passage.parameters, 'adds', 'add')} to the loss "
                    "through it is lost.",
                    names,
                    severity="warning",
                    step=replayed.step,
                    location=passage.location,
                )
                return


@cause(
    "summed-replica",
    mistake="Every rank adds its copy of a replicated parameter to a partial result, which is then "
    "summed, as with the bias of a row-parallel layer. It counts once for each rank.",
    evidence="The parameter lies before an all-reduce, and each replica gets the true gradient "
    "divided by their number.",
    fix="add it after the all-reduce.",
)
def summed_replica(evidence: Evidence) -> Iterator[Diagnosis]:
    replayed = first_wrong(evidence)
    if replayed and (passage := _summed_replicas(replayed)):
        count = round(replayed.scale / replayed.fits[replayed.wrong[0]].ratio)
        yield Diagnosis(
            "true-gradient",
            f"{subject(replayed.wrong, 'is', 'are')} counted {count} times\n"
            f"Each rank adds its copy before the {passage.operation}{at(passage.location)}.",
            replayed.wrong,
            explains=GRADIENTS,
            step=replayed.step,
            location=passage.location,
        )


def _summed_replicas(replayed: Replayed) -> Passage | None:
    """The sum that comes after the wrong parameters, if they are copies that each get one share."""
    wrong, ranks = set(replayed.wrong), replayed.ranks_in_a_model
    replicated = {name for members in replayed.replicas for _, name in members}
    shares = (replayed.fits[name].matches(replayed.scale / ranks) for name in wrong)
    if ranks == 1 or replayed.unsynchronised or not (wrong <= replicated and all(shares)):
        return None
    sums = [each for each in replayed.passages if each.operation == "all_reduce"]
    # If all that lies before the sum is wrong, the sum's backward is to blame.
    return next((each for each in sums if wrong < each.parameters), None)


@cause(
    "averaged-experts",
    mistake="The ranks hold different experts, and their gradients are averaged all the same, as "
    "by DDP. Each rank's experts are then lasting copies of the others'. A warning.",
    evidence="Parameters between the two halves of an all-to-all exchange are equal, and get equal "
    "gradients, on the ranks of that exchange.",
    fix="keep the experts out of DDP and of the all-reduce, and divide their gradients by the "
    "number of ranks.",
)
def averaged_experts(evidence: Evidence) -> Iterator[Diagnosis]:
    if names := next((each.averaged_experts for each in evidence.replayed), ()):
        yield Diagnosis(
            "true-gradient",
            f"The experts of different ranks stay equal in {subject(names)}\n"
            "An all_to_all sends tokens to them, and their gradients are then averaged.",
            names,
            severity="warning",
        )


def unshared_batches(evidence: Evidence) -> Iterator[Diagnosis]:
    """`unshared-batch` in a pipeline, and in tensor parallelism that is written by hand."""
    for replayed in evidence.replayed[:1] if evidence.unmirrored else ():
        for model in (ranks for ranks in replayed.models if len(ranks) > 1):
            message = _labels_of_other_samples(evidence, model) or _sums_other_tokens(
                evidence, model
            )
            if message:
                yield Diagnosis("ranks-agree", message, explains=TRAINING, step=replayed.step)
                return


def _labels_of_other_samples(evidence: Evidence, model: Sequence[int]) -> str | None:
    steps = evidence.fsdp.steps[0]
    loaded = {r: facts[0] for r in model if (facts := evidence.fsdp.of_rank(r, FirstSamples))}
    earlier = {rank: each for rank, each in loaded.items() if not steps[rank].has_scalar_loss}
    for rank, last in loaded.items():
        alike = [other for other, each in earlier.items() if each.dataset_size == last.dataset_size]
        if rank not in earlier and alike and last.digest not in {earlier[r].digest for r in alike}:
            return (
                f"Ranks {alike[0]} and {rank} are stages of one pipeline, but get different batches"
                f"\nThe loader{at(last.location)} gives the last stage the labels of other samples."
            )
    return None


def _sums_other_tokens(evidence: Evidence, model: Sequence[int]) -> str | None:
    replayed = evidence.replayed[0]
    first, second = (evidence.fsdp.steps[replayed.step - 1][rank] for rank in model[:2])
    # Without shards, the sum is of statistics, as in SyncBatchNorm.
    shared = {each[0][1] for each in replayed.replicas if set(model) <= {r for r, _ in each}}
    alike = {each.first[1] for each in replayed.lookalikes}
    has_shards = any(
        name not in shared | alike and not fit.is_sharded for name, fit in replayed.fits.items()
    )
    is_unequal = first.inputs != second.inputs and first.loss != second.loss
    if replayed.only_sums and has_shards and is_unequal:
        return (
            f"Ranks {listed(model[:2])} add up their activations, but get different batches\n"
            "Each computes its part of a layer on other samples."
        )
    return None


def mixed_shards(evidence: Evidence) -> Iterator[Diagnosis]:
    """`shards-added` as the tape sees it."""
    if replayed := first_wrong(evidence):
        fits = [replayed.fits[name] for name in replayed.wrong]
        is_mixed = any(not fit.has_true_direction for fit in fits)
        if is_mixed and all(fit.is_sharded and fit.reduced_at for fit in fits):
            yield Diagnosis(
                "true-gradient",
                f"Different shards of {subject(replayed.wrong)} are mixed\n"
                f"The collective{at(fits[0].reduced_at)} combines the ranks' gradients, "
                "although each rank holds other elements.",
                replayed.wrong,
                explains=TRAINING,
                step=replayed.step,
                location=fits[0].reduced_at,
            )


def clips_by_another_norm(evidence: Evidence) -> Iterator[Diagnosis]:
    """`replicas-counted` as the tape sees it. A right clip leaves one norm in each step."""
    if evidence.divergence or first_wrong(evidence):
        return
    steps = [each for each in evidence.replayed if _clips_by_one_factor(each)]
    steps = [each for each in steps if each.fits.keys() == steps[0].fits.keys()]
    if not steps or any(each.unjudged or each.unsynchronised or each.lookalikes for each in steps):
        return
    first = steps[0]
    euclidean, *others = zip(*(each.norms for each in steps), strict=True)
    is_steady = any(first.is_close(min(each), max(each)) for each in (euclidean, *others))
    ranks = evidence.fsdp.world_size
    multiples = (euclidean[0] * math.sqrt(n) for n in range(2, ranks + 1) if ranks % n == 0)
    is_counted_again = not _is_round(euclidean[0], 2) and any(_is_round(m, 1) for m in multiples)
    # Beside a reference, a norm that varies has been shown to be the program's own choice.
    if is_counted_again or (evidence.unmirrored and not is_steady):
        location = next(iter(first.fits.values())).scaled_at
        yield Diagnosis(
            "true-gradient",
            "Gradients are clipped by another norm than their true one\n"
            f"After the clip{at(location)} it is {listed(f'{each:.4g}' for each in euclidean)} in "
            f"step{'s' if len(steps) > 1 else ''} {listed(each.step for each in steps)}.",
            severity="warning",
            fix="count each element once: sum the squares over a gradient's shards, do not average "
            "them, and leave its replicas out.",
            step=first.step,
            location=location,
        )


def _clips_by_one_factor(replayed: Replayed) -> bool:
    factors = [factor for by_name in replayed.clips for factor in by_name.values()]
    if not (factors and max(factors) < 1 and replayed.is_close(min(factors), max(factors))):
        return False
    # Shards that were drawn from one seed look like replicas, so their true norm is not known.
    twins = (fit for fit in replayed.fits.values() if fit.twins > 1)
    return all(math.isclose(fit.ratio, replayed.scale, rel_tol=0.1) for fit in twins)


def _is_round(value: float, digits: int) -> bool:
    return math.isclose(value, float(f"{value:.{digits}g}"), rel_tol=1e-4)


def unequal_clips(evidence: Evidence) -> Iterator[Diagnosis]:
    """`local-clip` where there is no reference."""
    for replayed in evidence.replayed if evidence.unmirrored else ():
        if replayed.unsynchronised or replayed.wrong:
            return
        clips = [by_name for by_name in replayed.clips if by_name]
        # A program may clip each model or each tensor apart, but not each of its shards.
        if all(len(set(by_name.values())) == 1 for by_name in clips):
            groups = {"": [next(iter(by_name.values())) for by_name in clips]}
        else:
            sharded = (name for name, fit in replayed.fits.items() if fit.is_sharded)
            groups = {name: [each[name] for each in clips if name in each] for name in sharded}
        for name, factors in groups.items():
            if factors and not math.isclose(min(factors), max(factors), rel_tol=_SAME_FACTOR):
                places = (fit.scaled_at for fit in replayed.fits.values() if fit.scaled_at)
                yield Diagnosis(
                    "true-gradient",
                    "Each rank clips by the norm of its own part of the model\n"
                    f"At step {replayed.step} the ranks scale {name or 'their gradients'} by "
                    f"{listed(f'{each:.5g}' for each in factors)}.",
                    [name] if name else list(replayed.fits),
                    explains=TRAINING,
                    fix="sum the squared norm over all parts of the model, counting each replica "
                    "once, and pass its root to clip_grads_with_norm_.",
                    step=replayed.step,
                    location=next(places, None),
                )
                return


def unsynchronised_replicas(evidence: Evidence, drifting: set[str]) -> Iterator[Diagnosis]:
    """`unsynced-parameter` where there is no reference. `drifting` have come apart in the run."""
    for replayed in evidence.replayed:
        pairs = {first[1]: (first[0], second[0]) for first, second in replayed.unsynchronised}
        names = [name for name in replayed.fits if name in pairs and name in drifting]
        # If other gradients are wrong too, the replicas differ because of that.
        if names and pairs.keys() >= set(replayed.wrong):
            fix = (
                "all-reduce the gradient over the ranks that hold it; under DDP, call the wrapper."
            )
            if evidence.is_model_parallel:
                fix = (
                    "sum its gradient over the ranks that hold it. For a norm on a sharded "
                    "sequence, SequenceParallel() in the plan does that."
                )
            yield Diagnosis(
                "ranks-agree",
                f"{subject(names, 'is', 'are')} not synchronised between ranks\n"
                f"Ranks {listed(pairs[names[0]])} hold the same {names[0]}, and each gives it only "
                "its own part of the gradient.",
                names,
                explains=TRAINING,
                fix=fix,
                step=replayed.step,
            )
            return
    yield from lookalikes(evidence, across_stages=False)


def lookalikes(evidence: Evidence, across_stages: bool) -> Iterator[Diagnosis]:
    """Tensors that start equal and drift apart, where nothing says that they are one."""
    steps = () if first_wrong(evidence) or not evidence.unmirrored else evidence.replayed
    found = [e for each in steps for e in each.lookalikes if e.is_across_stages == across_stages]
    if not found:
        return
    (rank, name), (other_rank, other) = found[0].first, found[0].second
    names = dict.fromkeys(n for each in found for _, n in (each.first, each.second))
    if across_stages:
        message = (
            f"{name} on rank {rank} and {other} on rank {other_rank} start equal, and train apart\n"
            "If they are tied, their gradients are never summed across the stages."
        )
        fix = "if they are tied, all-reduce the two gradients before each step."
    else:
        message = (
            f"{subject(names, 'starts', 'start')} equal on ranks {rank} and {other_rank}, and "
            "then differs\nEither these are replicas whose gradients are never summed, or shards "
            "that began alike."
        )
        fix = "if they are replicas, all-reduce their gradients; if shards, nothing is wrong."
    yield Diagnosis("true-gradient", message, names, severity="warning", fix=fix)
