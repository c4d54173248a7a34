"""A cause: what `shardcheck explain` says about it, and the rule that recognises it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from shardcheck.data.finding import Finding, Location, Severity
from shardcheck.judge.evidence import Evidence

GRADIENTS = frozenset({"gradients-arrive", "gradients-match", "weights-change"})
UPDATES = frozenset({"updates-match", "weights-change"})
TRAINING = GRADIENTS | UPDATES | {"loss-curve", "ranks-agree", "finite"}
EVERYTHING = TRAINING | {"completes"}


@dataclass(frozen=True)
class Diagnosis:
    check: str
    message: str
    parameters: Collection[str] = ()
    explains: Collection[str] = ()
    """The checks whose symptoms it accounts for."""
    also_fails: Collection[str] = ()
    is_local: bool = False
    """It accounts for them only in its own parameters."""
    severity: Severity = "error"
    fix: str = ""
    """More precise than the cause's own."""
    step: int | None = None
    rank: int | None = None
    location: Location | None = None


Rule = Callable[[Evidence], Iterable[Diagnosis]]


@dataclass(frozen=True)
class Cause:
    id: str
    mistake: str
    """What is wrong, and what comes of it."""
    evidence: str
    """What shardcheck sees."""
    fix: str
    rule: Rule = field(default=lambda evidence: (), compare=False)


def cause(id: str, *, mistake: str, evidence: str, fix: str) -> Callable[[Rule], Cause]:
    return lambda rule: Cause(id, mistake, evidence, fix, rule)


@dataclass(frozen=True)
class Symptom(Finding):
    """Something seen, before any cause is known. It becomes a finding if none accounts for it."""

    is_consequence: bool = False
    """It came after the runs had parted, so it says nothing new."""
