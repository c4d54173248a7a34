"""Rules for the causes that show in a user's own loop without a further run."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator

from shardcheck.data.events import RankLog
from shardcheck.data.facts import BlankOptimizer, TokensWeighed
from shardcheck.data.trace import Step
from shardcheck.judge.cause import Diagnosis
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, listed

# Padding and masking make all counts differ a little, which only adds noise to the gradient.
_UNEVEN = 1.5
_FEWEST_STEPS = 4


def uneven_tokens(evidence: Evidence) -> Iterator[Diagnosis]:
    """An error if the same rank's tokens always weigh less: that is a bias, not noise."""
    steps = list(zip(*map(_tokens_by_step, evidence.fsdp.ranks), strict=False))
    means = [[count for count, _ in ranks] for ranks in steps if _is_mean_per_rank(ranks)]
    ratios = [max(counts) / min(counts) for counts in means]
    if 2 * len(means) <= len(steps) or (ratio := statistics.median(ratios)) < _UNEVEN:
        return
    ((rank, times),) = Counter(counts.index(max(counts)) for counts in means).most_common(1)
    is_bias = times == len(steps) >= _FEWEST_STEPS and min(ratios) >= _UNEVEN
    fact = evidence.fsdp.first(TokensWeighed)
    location = fact.location if fact else None
    yield Diagnosis(
        "joined-batch" if is_bias else "gradients-match",
        f"The ranks' tokens are weighted unequally\n"
        f"Each rank takes its own mean{at(location)}, at first over {listed(means[0])} tokens.\n"
        f"In a typical step a token weighs {ratio:.2g} times more on one rank than on another.",
        severity="error" if is_bias else "warning",
        rank=rank if is_bias else None,
        location=location,
    )


def _tokens_by_step(log: RankLog) -> Iterator[tuple[int, float]]:
    count, weight = 0, 0.0
    for event in log.events:
        if isinstance(event, TokensWeighed):
            count, weight = count + event.count, weight + event.total_weight
        elif isinstance(event, Step):
            yield count, weight
            count, weight = 0, 0.0


def _is_mean_per_rank(ranks: tuple[tuple[int, float], ...]) -> bool:
    return all(count and math.isclose(weight, ranks[0][1], rel_tol=1e-2) for count, weight in ranks)


def blank_optimizer(evidence: Evidence) -> Iterator[Diagnosis]:
    # One rank's shards may have had no gradient yet.
    facts = [evidence.fsdp.of_rank(rank, BlankOptimizer) for rank in range(evidence.world_size)]
    if not all(facts):
        return
    fact = facts[0][0]
    if fact.was_restored:
        message = (
            "The optimizer's state is lost on resuming\n"
            f"After the checkpoint is loaded{at(fact.location)}, its moments start again from zero."
        )
        fix = "save and load the optimizer's state with the model's."
    else:
        message = (
            "The optimizer counts a step that it took before any backward\n"
            f"Reading its state{at(fact.location)} made it step, which shifts its bias correction."
        )
        fix = "read a fresh optimizer's state only in order to load a checkpoint into it."
    yield Diagnosis("resume", message, fix=fix, location=fact.location)
