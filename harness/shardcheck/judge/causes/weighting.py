"""Mistakes in how much the ranks, the micro-batches and the tokens count in the gradient."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from shardcheck.data.gradients import Replayed, Term
from shardcheck.data.joined import JoinedCompared
from shardcheck.judge.cause import GRADIENTS, Diagnosis, cause
from shardcheck.judge.checks import joined_batch
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, listed, subject
from shardcheck.judge.true_gradient import first_wrong, has_diverged, overall_factor

# From this ratio on, the weights of two tokens are worth a warning.
_UNEVEN = 1.1
# It is an error if one rank has this many times the tokens of another, in this many steps.
_BIASED, _FEWEST_STEPS = 1.5, 4


def wrong_factors(evidence: Evidence) -> Iterator[Diagnosis]:
    """`gradient-scale` as the tape sees it: of the whole model, or of some of its parameters."""
    if any(has_diverged(evidence, each.step) for each in evidence.replayed[:1]):
        return
    yield from _of_some_parameters(evidence)
    if (factor := overall_factor(evidence)) is None or factor.needs_one_rank:
        return
    replayed = evidence.replayed[0]
    counts = [("ranks", factor.may_be_ranks), ("micro-batches", factor.may_be_micro_batches)]
    is_product = factor.whole > replayed.micro_batches
    joint = " times that of " if is_product else " or of "
    of_what = joint.join(name for name, holds in counts if holds)
    fit, term = next(iter(replayed.fits.values())), replayed.terms[0]
    location = fit.reduced_at or fit.scaled_at or next(iter(term.callers), None)
    if fit.reduced_at:
        source = f"They pass through a collective{at(location)} after backward."
    elif replayed.is_close(replayed.scale, 1):
        source = f"The factor is in the loss{at(location)} itself."
    else:
        source = f"They are {replayed.scale:.4g} times the gradient of the loss that was computed."
    yield Diagnosis(
        "true-gradient",
        f"All gradients are {factor.whole} times too {'large' if factor.value > 1 else 'small'}, "
        f"which is the number of {of_what}\n{source} "
        "Adam all but hides that; SGD and clipping do not.",
        severity="warning",
        fix=f"divide by the number of {of_what} exactly once. "
        + ("FSDP and DDP average over ranks by themselves." if factor.may_be_ranks else ""),
        step=replayed.step,
        location=location,
    )


def _of_some_parameters(evidence: Evidence) -> Iterator[Diagnosis]:
    replayed = first_wrong(evidence) or next((e for e in evidence.replayed if e.rescaled), None)
    if replayed is None or replayed.unsynchronised:
        return
    names = replayed.wrong if replayed.wrong and not replayed.caveat else replayed.rescaled
    fits = [replayed.fits[name] for name in names]
    ratio = fits[0].ratio / replayed.scale
    count = round(max(ratio, 1 / ratio)) if ratio > 0 else 1
    is_ranks = count > 1 and evidence.fsdp.world_size % count == 0
    exact = replayed.scale * (count if ratio > 1 else 1 / count)
    if not (is_ranks and all(fit.matches(exact) for fit in fits)):
        return
    replicated = {name for members in replayed.replicas for _, name in members}
    if replayed.wrong and (ratio < 1 or replicated.issuperset(names)):
        return  # These come from a collective in the forward pass, and other rules name that.
    location = next((fit.scaled_at for fit in replayed.fits.values() if fit.scaled_at), None)
    yield Diagnosis(
        "true-gradient",
        f"The gradient of {subject(names)} is {count} times too {'large' if ratio > 1 else 'small'}"
        f"\nThat is a number of ranks, and the other gradients are right.",
        names,
        explains=GRADIENTS,
        severity="error" if replayed.wrong else "warning",
        fix="divide every gradient by the number of ranks exactly once, an expert's too."
        if ratio > 1
        else "sum this gradient over the ranks that share a batch, and do not average it.",
        step=replayed.step,
        location=location,
    )


@cause(
    "uneven-token-mean",
    mistake="Each rank or micro-batch takes its own mean over a different number of tokens, so the "
    "tokens of short batches weigh more. A warning, unless one rank always has far more tokens.",
    evidence="In the true gradient, batches with different numbers of tokens weigh the same. With "
    "`joined`, the gradient differs from that of one process on the joined batch.",
    fix="sum the loss over tokens, and divide by the mean number of tokens that a rank has in the "
    "whole step.",
)
def uneven_token_mean(evidence: Evidence) -> Iterator[Diagnosis]:
    if found := list(_on_the_joined_batch(evidence)):
        yield from found
    elif evidence.expected.is_script or not evidence.expected.is_third_party:
        # The batches of a stock architecture are shardcheck's own.
        yield from _on_the_tape(evidence)


def _on_the_joined_batch(evidence: Evidence) -> Iterator[Diagnosis]:
    joined = evidence.joined
    if not (joined and joined.leader.finished and joined.leader.steps and joined.reference.steps):
        return
    whole, mean = joined.leader.losses[0], joined.reference.losses[0]
    losses = [step.loss for step in joined.reference.steps[0]]
    symptom = next(joined_batch(joined), None)
    if symptom and whole != mean and min(losses) <= whole <= max(losses):
        yield Diagnosis(
            "joined-batch",
            "The ranks' tokens are weighted unequally\n"
            f"The mean of the ranks' losses is {mean:.6g}; the joined batch has {whole:.6g}.",
            symptom.parameters,
            explains={"joined-batch"},
        )


def _on_the_tape(evidence: Evidence) -> Iterator[Diagnosis]:
    steps = [terms for each in evidence.replayed if (terms := _own_means(each))]
    ratios = [
        max(abs(t.weight) for t in terms) / min(abs(t.weight) for t in terms) for terms in steps
    ]
    if max(ratios, default=1) < _UNEVEN:
        return
    tokens = [Counter[int]() for _ in steps]
    for by_rank, terms in zip(tokens, steps, strict=True):
        for term in terms:
            by_rank[term.rank] += term.tokens
    fullest = {by_rank.most_common(1)[0][0] for by_rank in tokens}
    is_far = all(max(each.values()) >= _BIASED * min(each.values()) for each in tokens)
    is_bias = (
        len(steps) >= _FEWEST_STEPS and len(fullest) == 1 and is_far and min(ratios) >= _BIASED
    )
    most_uneven = ratios.index(max(ratios))
    shown = sorted(steps[most_uneven], key=lambda term: term.rank)
    location = next(iter(shown[0].callers), None)
    is_by_rank = len(shown) == len(tokens[most_uneven])
    who = "rank" if is_by_rank else "micro-batch"
    # With `--joined`, the user has asked for the gradient of one process.
    joined = evidence.one_process
    is_error = is_bias or (isinstance(joined, JoinedCompared) and not joined.difference.is_noise)
    yield Diagnosis(
        "joined-batch" if is_error else "true-gradient",
        f"The {'ranks' if is_by_rank else 'micro-batches'}' tokens are weighted unequally\n"
        f"Each {who} takes its own mean{at(location)}, "
        f"in the most uneven step over {listed(term.tokens for term in shown[:8])} tokens.\n"
        f"There one token weighs {max(ratios):.1f} times as much as another.",
        explains={"joined-batch"},
        severity="error" if is_error else "warning",
        rank=fullest.pop() if is_bias else None,
        location=location,
    )


def _own_means(replayed: Replayed) -> Sequence[Term]:
    """The instances of the heaviest term, if each batch of them weighs the same as a whole."""
    by_place: dict[object, list[Term]] = defaultdict(list)
    for term in replayed.terms:
        by_place[term.callers, term.operator].append(term)
    terms = max(by_place.values(), key=lambda each: abs(sum(t.total for t in each)), default=[])
    # Where a rank's loss has more such terms than micro-batches, it adds up several losses.
    if not terms or max(Counter(term.rank for term in terms).values()) > replayed.micro_batches:
        return ()
    each_apart = list(range(len(terms)))
    by_rank = [term.rank for term in terms]
    # A count that is all-reduced gives all ranks' tokens in one micro-batch the same weight.
    by_micro_batch = [float(f"{term.weight:.4g}") for term in terms]
    for batches in (each_apart, by_rank, by_micro_batch):
        totals: dict[float, float] = defaultdict(float)
        for batch, term in zip(batches, terms, strict=True):
            totals[batch] += term.total
        if math.isclose(min(totals.values()), max(totals.values()), rel_tol=1e-2):
            return terms
    return ()
