"""What checks and rules produce: a `Symptom`, and a `Diagnosis` of a known `Cause`.

[Note: Precedence between rules]
Every rule runs on every `Evidence`, and no rule sees what another has found. Each diagnosis
becomes a finding: nothing ranks them or drops one. So where one fault would trigger two rules, the
rule that only sees a side effect must stay silent by itself, by testing for the other's evidence:

    this rule stays silent       on the evidence of
    unsynced-parameter           broken-tie
    bypassed-forward             broken-tie, unsharded-operand
    replica-init                 broken-tie, unsynced-parameter
    sharded-init                 broken-tie, uninitialised-tensor, replica-init, stale-copy
    identical-shards             sharded-init
    buffer-differs               stale-copy
    local-clip                   broken-tie, output-modified, late-unfreeze, unsynced-parameter
    gradient-scale               the same four, and local-clip
    not-optimized                stale-optimizer, late-unfreeze
    optimizer-groups             stale-optimizer

A new rule may therefore need a new exclusion in an existing one. The order of `catalogue.CAUSES`
only orders the findings, and decides which of two equally close diagnoses lists a symptom.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from shardcheck.data.finding import Finding, Location, Severity, Stage
from shardcheck.judge.evidence import Evidence

ComparisonCheck = Literal["loss-curve", "gradients-match", "updates-match", "evaluation-matches"]
"""The checks that are a direct comparison with the reference."""
_HealthCheck = Literal[
    "true-gradient", "gradients-arrive", "weights-change", "ranks-agree", "finite", "completes"
]
_FeatureCheck = Literal["sharded", "checkpointing", "precision", "resume", "joined-batch"]
_JobCheck = Literal["saved", "data", "schedule"]
CheckName = Literal[ComparisonCheck, _HealthCheck, _FeatureCheck, _JobCheck, "forward-matches"]
"""Every check that the judge reports. Only a diagnosis can fail `checkpointing` or `precision`."""

# The usual values of `Diagnosis.explains`.
GRADIENTS: set[CheckName] = {
    "gradients-arrive",
    "gradients-match",
    "true-gradient",
    "weights-change",
}
UPDATES: set[CheckName] = {"updates-match", "weights-change"}
TRAINING: set[CheckName] = {*GRADIENTS, *UPDATES, "loss-curve", "ranks-agree", "finite"}
TRAINING_OR_CRASH: set[CheckName] = {*TRAINING, "completes"}


@dataclass(frozen=True)
class Symptom(Finding):
    """What a check saw. It becomes a finding of its own if no diagnosis explains it."""

    check: CheckName
    severity: Severity = field(default="error", kw_only=True)
    is_consequence: bool = False
    """It appeared after FSDP had diverged from the reference, so any error explains it."""


@dataclass(frozen=True)
class Diagnosis:
    """One occurrence of a cause, as its rule found it in the evidence."""

    check: CheckName
    """The check that it is reported under, and that it fails if it is an error."""
    message: str
    parameters: Collection[str] = ()
    """The FQNs of the parameters, or the paths of the modules, that are at fault."""
    explains: Collection[CheckName] = ()
    """The checks whose symptoms are listed under this diagnosis, and not as separate findings."""
    also_fails: Collection[CheckName] = ()
    is_local: bool = False
    """It explains symptoms only in `parameters`. Those in other parameters are still reported."""
    severity: Severity = "error"
    fix: str = ""
    """If given, it replaces the general fix of the cause."""
    step: int | None = None
    rank: int | None = None
    location: Location | None = None
    stage: Stage | None = None

    @classmethod
    def of(cls, symptom: Symptom, explains: Collection[CheckName], why: str = "") -> "Diagnosis":
        """For a symptom that can have only one cause."""
        return cls(
            symptom.check,
            f"{symptom.message}\n{why}".rstrip(),
            symptom.parameters,
            explains=explains,
            severity=symptom.severity,
            step=symptom.step,
            rank=symptom.rank,
            stage=symptom.stage,
        )


Rule = Callable[[Evidence], Iterable[Diagnosis]]


@dataclass(frozen=True)
class Cause:
    """A known mistake: the text of `shardcheck explain`, and the rule that recognises it."""

    id: str
    mistake: str
    """What is wrong, and what comes of it."""
    evidence: str
    """What shardcheck sees."""
    fix: str
    rule: Rule = field(default=lambda evidence: (), compare=False)


def cause(id: str, *, mistake: str, evidence: str, fix: str) -> Callable[[Rule], Cause]:
    """Turns a rule into a `Cause`. The function itself is then that object's `rule`."""
    return lambda rule: Cause(id, mistake, evidence, fix, rule)
