"""The check `forward-matches`, and the activations that ranks should share and do not."""

from array import array
from collections.abc import Iterator

from shardcheck.data.forward import (
    DeclaredReplicated,
    Deviation,
    LoneLayer,
    TwinCompared,
    TwinSkipped,
)
from shardcheck.data.trace import Sample, Trace
from shardcheck.judge.agreement import first_split, largest_gap
from shardcheck.judge.cause import Symptom
from shardcheck.judge.endings import culprit, describe
from shardcheck.judge.phrases import at, listed

# Replicas of an activation are normally equal bit for bit. This allows for a GPU's atomic adds.
_ROUNDING = 1e-4


def forward_matches(twin: Trace) -> Iterator[Symptom] | None:
    """None if nothing was found, and not all of the model was compared."""
    found = [each for each in twin.each(TwinCompared) if each.deviation]
    symptoms = [_symptom(each, each.deviation) for each in found[:1] if each.deviation]
    return iter(symptoms) if symptoms or not why_skipped(twin) else None


def why_skipped(twin: Trace) -> str | None:
    if skipped := twin.first(TwinSkipped):
        return skipped.reason
    if found := culprit(twin):
        ending = describe(twin, *found).partition("\n")[0]
        return f"the run that compares them did not finish ({ending})"
    if twin.first(TwinCompared):
        return None
    if twin.first(LoneLayer):
        return "the program calls the sharded layers, not a model around them"
    return "no weight is sharded as a DTensor while the model runs"


def forward_notes(twin: Trace | None) -> Iterator[str]:
    if twin and (reason := why_skipped(twin)):
        yield f"The forward pass was not compared with the unsharded model's: {reason}."


def _symptom(compared: TwinCompared, deviation: Deviation) -> Symptom:
    fix = ""
    if compared.undivided:
        names = listed(compared.undivided)
        fix = (
            f"it matches a model with {compared.ranks} times the {names}. If yours is the whole "
            f"model's, divide it by {compared.ranks}; if it is one rank's, all is well."
        )
    return Symptom(
        "forward-matches",
        f"{module_named(deviation)} computes another function than it does unsharded\n"
        f"{measured(deviation)}",
        fix,
        severity="warning" if compared.undivided else "error",
        parameters=deviation.parameters,
        step=1,
        location=deviation.location,
        stage="output",
    )


def module_named(deviation: Deviation) -> str:
    return f"{deviation.module or 'The model'} ({deviation.kind})"


def measured(deviation: Deviation) -> str:
    return (
        f"On the same inputs and weights, {deviation.activation}{at(deviation.location)} is off "
        f"by {deviation.distance:.1e} of its norm; rounding explains {deviation.tolerance:.1e}."
    )


def first_unshared(trace: Trace) -> tuple[int, DeclaredReplicated, DeclaredReplicated] | None:
    """A rank, its first declaration that its group's first rank contradicts, and that rank's."""
    found = []
    for rank in range(trace.world_size):
        own = trace.of_rank(rank, DeclaredReplicated)
        for ranks in dict.fromkeys(each.ranks for each in own):
            ours = (each for each in own if each.ranks == ranks)
            firsts = (e for e in trace.of_rank(ranks[0], DeclaredReplicated) if e.ranks == ranks)
            for one, other in zip(ours, firsts, strict=False):
                if (one.step, one.module) != (other.step, other.module):
                    break
                if _differ(one.value, other.value):
                    found.append((rank, one, other))
                    break
    first = min(found, key=lambda each: each[1].step, default=None)
    # Replicas of a weight that have come apart make their activations differ too.
    split = first_split(trace)
    return None if first and split and split.step < first[1].step else first


def _differ(left: Sample, right: Sample) -> bool:
    if left.digest == right.digest:
        return False
    if len(left.values) != len(right.values):
        return True
    largest = max(map(abs, array("d", left.values)), default=0.0)
    has_other_norm = abs(left.norm - right.norm) > _ROUNDING * left.norm
    return has_other_norm or largest_gap(left, right) > _ROUNDING * largest
