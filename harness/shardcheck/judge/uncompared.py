"""What the reference could not compare, although it ran beside the FSDP run to the end."""

from shardcheck.data.facts import FaintUpdates, Redrawn
from shardcheck.data.trace import Point
from shardcheck.judge.cause import CheckName
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, subject

# Some parameters hardly move in any model, such as an attention key's bias. Their share of the
# elements must be larger than this to matter.
_FAINT_SHARE = 0.1


def uncompared(evidence: Evidence) -> dict[CheckName, str]:
    """The checks that cannot claim a pass, each with the note that says why."""
    reasons: dict[CheckName, str] = {}
    if not evidence.comparisons:
        return reasons
    if faint := _faint_updates(evidence):
        reasons["updates-match"] = (
            f"The updates of {subject(faint)} are too small to be told from rounding, so a wrong "
            "one could go unseen. Check more steps, or with a higher rate or no warm-up."
        )
    for fact in reversed(evidence.reference.of_rank(0, Redrawn)):
        why = f"random numbers go into it{at(fact.location)}, and a shard gets other numbers"
        if fact.point == "update":
            reasons["updates-match"] = (
                f"The update of {subject(fact.names)} was not compared: {why}."
            )
        elif fact.point != "start":
            reasons["gradients-match"] = (
                f"The gradient of {subject(fact.names)} was compared after backward, and not as "
                f"the optimizer gets it: {why}."
            )
    return reasons


def redrawn_at(evidence: Evidence, point: Point) -> set[str]:
    """The tensors that random numbers went into before this point, in some step."""
    facts = evidence.reference.of_rank(0, Redrawn)
    return set[str]().union(*(fact.names for fact in facts if fact.point == point))


def _faint_updates(evidence: Evidence) -> list[str]:
    facts = evidence.reference.of_rank(0, FaintUpdates)
    trained = evidence.in_optimizer | evidence.moved
    sizes = {name: p.numel for name, p in evidence.layout.parameters.items() if name in trained}
    names = [name for name in facts[-1].names if name in sizes] if facts else []
    return names if sum(sizes[name] for name in names) > _FAINT_SHARE * sum(sizes.values()) else []
