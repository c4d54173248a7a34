"""Which unit a crash involves, and who used its memory outside its call."""

from collections.abc import Mapping

from shardcheck.data.events import Ending
from shardcheck.data.trace import Start
from shardcheck.data.trail import CrashedInUnit, Use
from shardcheck.judge.crashes import is_about_shards
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.origin.search import Origin
from shardcheck.judge.origin.stretches import only
from shardcheck.judge.phrases import at, subject


def crash_origin(trail: Evidence, crash: Ending) -> Origin | None:
    """None if the second run ended otherwise, or no parameter had a part in it."""
    found = culprit(trail.leader)
    if found is None or (found[1].kind, found[1].location) != (crash.kind, crash.location):
        return None
    events = trail.leader.whole.ranks[found[0]].events
    # A model that crashes in its first call is in no step's layout.
    starts = only(Start, events)
    units = {name: each.unit for s in starts for name, each in s.layout.parameters.items()}
    uses = list(only(Use, events))
    here = [use for use in uses if use.location == crash.location]
    involved = [use for use in here if use.action == "fails" or use.is_freed]
    involved = involved or [use for use in here if use.action == "reads"]
    if is_about_shards(crash):  # A shard that forward has accepted may fail only in backward.
        involved = involved or [
            use for use in uses if (use.action, use.role) == ("reads", "weight")
        ]
    if in_fsdp := next(only(CrashedInUnit, events), None):
        names = in_fsdp.names
        lines = [f"FSDP raises as it handles {_unit_named(units.get(names[0]))}."]
    elif involved:
        names, lines = involved[-1].names, [_involvement(involved[-1], units)]
    else:
        return None
    suspects = [use for use in uses if not set(use.names).isdisjoint(names) and _is_unusual(use)]
    if not suspects:
        return Origin(None, names, lines, crash.location)
    last = suspects[-1]
    verb = "reads" if last.action == "reads" else "changes"
    place = f"The code{at(last.location)}" if last.location != crash.location else "That line"
    lines.append(f"{place} {verb} {subject(last.names)} outside that unit's call.")
    return Origin(None, tuple(dict.fromkeys((*last.names, *names))), lines, last.location)


def _involvement(use: Use, units: Mapping[str, str | None]) -> str:
    name, unit = use.names[0], units.get(use.names[0])
    what = {
        "weight": f"this rank's shard of {name}" if unit else name,
        "gathered weight": f"the gathered {name}",
        "gradient": f"the gradient of {name}",
        "optimizer state": f"the optimizer's state for {name}",
    }[use.role]
    owner = f", of {_unit_named(unit)}" if unit else ", which is in no unit"
    freed = " FSDP had freed that memory." if use.is_freed else ""
    return f"`{use.operator}` was given {what}{owner}.{freed}"


def _unit_named(unit: str | None) -> str:
    return "the root unit" if unit == "the root" else f"the unit {unit}"


def _is_unusual(use: Use) -> bool:
    is_lost = use.action == "writes" and use.role == "gathered weight"
    return is_lost or use.action == "rebinds" or (use.action == "reads" and not use.is_freed)
