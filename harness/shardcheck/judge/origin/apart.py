"""What the wrong parameters have in common, and the healthy ones lack."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from shardcheck.data.facts import OptimizerSeen
from shardcheck.data.finding import Location
from shardcheck.data.layout import is_within
from shardcheck.data.trail import Call
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, listed

_MOST_TRAITS = 2


class Trait(NamedTuple):
    text: str
    """It follows "Only they"."""
    location: Location | None = None
    is_call: bool = False


def set_apart(trail: Evidence, wrong: Collection[str]) -> tuple[str, Location | None] | None:
    """A sentence, and the line at which the first setting or call in it was made."""
    wrong = {name for name in wrong if name in trail.layout.parameters}
    healthy = set(trail.trainable).intersection(trail.in_use) - wrong
    if not wrong:
        return None
    holders = _holders(trail)
    shared = [trait for trait, names in holders.items() if wrong <= names]
    if not healthy:
        found, lead = [trait for trait in shared if trait.is_call], "All parameters"
    else:
        found = [trait for trait in shared if healthy.isdisjoint(holders[trait])]
        lead = "Unlike the healthy parameters, these"
    if healthy and not found:
        lacking = (
            t for t, names in holders.items() if healthy <= names and wrong.isdisjoint(names)
        )
        found, lead = [trait for trait in lacking if trait.is_call], "Only the healthy parameters"
    if found := found[:_MOST_TRAITS]:
        location = next((trait.location for trait in found if trait.location), None)
        return f"{lead} {listed(trait.text for trait in found)}.", location
    return None


def _holders(trail: Evidence) -> dict[Trait, set[str]]:
    """The parameters that have each trait. The more telling traits come first."""
    holders: dict[Trait, set[str]] = defaultdict(set)
    for trait, names in _traits(trail):
        holders[trait].update(names)
    return holders


def _traits(trail: Evidence) -> Iterator[tuple[Trait, Collection[str]]]:
    run, layout = trail.leader.whole, trail.layout
    # A tensor's hook does not outlive FSDP, so only the reference can tell whose it was.
    calls = [*run.each(Call), *trail.reference.whole.each(Call)]
    for call in calls:
        if not call.is_wrap:
            yield Trait(f"get `{call.text}`{at(call.location)}", call.location, True), call.names
    wraps = [call for call in calls if call.is_wrap]
    for unit in layout.units:
        location = next((call.location for call in wraps if unit.parameters[0] in call.names), None)
        for key, value in vars(unit.settings).items():
            text = f"are in a unit with {key}={value}, made{at(location) or ' so'}"
            yield Trait(text, location), unit.parameters
    for name, parameter in layout.parameters.items():
        if parameter.unit is None:
            yield Trait("are in no unit"), [name]
        if parameter.aliases:
            yield Trait("are tied to another module's"), [name]
        if name not in trail.in_optimizer:
            yield Trait("are in no optimizer"), [name]
        if is_within(name, *run.checkpointing.checkpointed):
            yield Trait("are checkpointed"), [name]
        yield Trait(f"are {parameter.dtype}"), [name]
    for seen in run.each(OptimizerSeen):
        optimizer = f"the {seen.kind}{at(seen.built_at)}"
        yield Trait(f"are in {optimizer}", seen.built_at), seen.settings
        for name, settings in seen.settings.items():
            for key, value in settings.items():
                yield Trait(f"have {key}={value} in {optimizer}", seen.built_at), [name]
    for call in wraps:
        if call.location:
            yield Trait(f"are wrapped{at(call.location)}", call.location), call.names
