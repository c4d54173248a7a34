"""Says how a plan differs from its baseline, in a reviewer's words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from shardcheck.data.layout import enclosing
from shardcheck.data.names import pattern_of
from shardcheck.data.parallelism import Parallelism, describe_mesh
from shardcheck.data.plan import NAME_LISTS, ROOT, Plan, PlanChange, Traffic, UnitGroup
from shardcheck.data.quantities import counted, format_apart, format_count
from shardcheck.plan.baseline import Peak

_GROUP_FIELDS = ("kind", "strategy", "precision", "parameters", "count")

Families = dict[str, list[UnitGroup]]
"""Unit groups by `pattern_of` their name, so that `layers.*` is compared with `layers.{0-1}`."""


def plan_changes(old: Plan, new: Plan) -> list[PlanChange]:
    """The differences. There are none exactly when the new plan has all that the old file says."""
    overall = [*_sizes(old, new), *_mesh(old.parallelism, new.parallelism)]
    overall += [*_checkpointing(old, new), *_collectives(old, new), *_parameter_lists(old, new)]
    return [*_units(old, new), *map(PlanChange, overall)]


def peak_changes(old: Peak | None, new: Peak | None) -> list[PlanChange]:
    """A peak that fell, or rose within the margin, is no change."""
    if old is None or new is None:
        side = "the baseline has no" if old is None else "this run could not predict the"
        return [] if old is new else [PlanChange(f"{side} memory peak")]
    if old.workload != new.workload:
        before, after = asdict(old.workload), asdict(new.workload)
        differing = [key for key in before if before[key] != after[key]]
        return [PlanChange(f"the peak's {key} {before[key]} to {after[key]}") for key in differing]
    peaks = {
        "peak memory": (old.running_bytes, new.running_bytes),
        "peak memory while loading": (old.loading_bytes, new.loading_bytes),
    }
    changes = []
    for name, (was, now) in peaks.items():
        # A rise while loading matters only if it also exceeds the steps' peak.
        if now > max(was, old.running_bytes) * (1 + old.margin_percent / 100):
            growth = f"{now / max(was, 1) - 1:+.0%}; the margin is {old.margin_percent:g}%"
            changes.append(PlanChange(f"{name} {' to '.join(format_apart(was, now))} ({growth})"))
    return changes


def _units(old: Plan, new: Plan) -> Iterator[PlanChange]:
    before, after = _families(old), _families(new)
    for pattern, groups in before.items():
        if pattern not in after:
            units, outer = counted(_count(groups), "unit"), _enclosing_unit(pattern, after)
            fate = f"became part of {outer}" if outer else "went, and no unit took its place"
            yield PlanChange(f"{_names(groups)}: {units} {fate}", groups[0].name, "removed")
    for pattern, groups in after.items():
        if pattern not in before:
            units, outer = counted(_count(groups), "new unit"), _enclosing_unit(pattern, before)
            text = f"{_names(groups)}: {units}" + (f", split from {outer}" if outer else "")
            yield PlanChange(text, groups[0].name, "added")
    for pattern, groups in after.items():
        if pattern in before and before[pattern] != groups:
            details = "; ".join(_family_changes(before[pattern], groups))
            yield PlanChange(f"{_names(groups)}: {details}", groups[0].name)


def _families(plan: Plan) -> Families:
    families: Families = defaultdict(list)
    for group in plan.units:
        families[pattern_of(group.name)].append(group)
    return families


def _enclosing_unit(pattern: str, families: Families) -> str | None:
    """The innermost unit that holds the modules of this pattern."""
    holders: dict[str, str] = {}
    for name in families:
        holders |= dict.fromkeys(name.split(" + "), name)  # One unit can span several modules.
    first = pattern.split(" + ")[0]
    for path in (first, *enclosing(first)):
        if (holder := holders.get(path or ROOT)) is not None:
            return "the root" if holder == ROOT else holder
    return None


def _family_changes(before: Sequence[UnitGroup], after: Sequence[UnitGroup]) -> Iterator[str]:
    if _count(before) != _count(after):
        yield f"{_count(before):,} to {counted(_count(after), 'unit')}"
    elif _names(before) != _names(after):
        yield f"was {_names(before)}"
    for name in _GROUP_FIELDS:
        was, now = _values(before, name), _values(after, name)
        # A change in the total count was reported above; only a shift between groups is new.
        is_unreported = name != "count" or (len(after) > 1 and _count(before) == _count(after))
        if was != now and is_unreported:
            yield f"{'class' if name == 'kind' else name} {was} -> {now}"


def _values(groups: Sequence[UnitGroup], name: str) -> str:
    """One field of the groups as text: a single value if they agree, or else `a / b`."""
    values = [getattr(group, name) for group in groups]
    texts = [f"{value:,}" if isinstance(value, int) else value or "none" for value in values]
    return texts[0] if len(set(texts)) == 1 else " / ".join(texts)


def _count(groups: Sequence[UnitGroup]) -> int:
    return sum(group.count for group in groups)


def _names(groups: Sequence[UnitGroup]) -> str:
    return ", ".join("the root" if group.name == ROOT else group.name for group in groups)


def _sizes(old: Plan, new: Plan) -> Iterator[str]:
    if old.world_size != new.world_size:
        yield f"ranks {old.world_size} to {new.world_size}"
    if old.parameters != new.parameters:
        yield f"parameters {old.parameters:,} to {new.parameters:,}"
    was, now = (plan.largest.parameters if plan.largest else 0 for plan in (old, new))
    if was and now and was != now:
        ratio = f"{now / was:.{1 if now > 2 * was else 2}f}x"
        yield f"largest unit {ratio} ({format_count(was)} to {format_count(now)} parameters)"


def _mesh(old: Parallelism, new: Parallelism) -> Iterator[str]:
    """A baseline without a mesh may be older than that key, and so says nothing of it."""
    if not old.splits_the_model:
        return
    if old.kinds != new.kinds:
        yield f"parallelism {' x '.join(old.kinds)} to {' x '.join(new.kinds) or 'none'}"
    if old.mesh != new.mesh:
        yield f"mesh {describe_mesh(old.mesh)} to {describe_mesh(new.mesh) or 'none'}"


def _checkpointing(old: Plan, new: Plan) -> Iterator[str]:
    """A plan that has no record of a step is reported with its collectives."""
    if old.checkpointed is None or new.checkpointed is None:
        return
    before, after = set(old.checkpointed), set(new.checkpointed)
    if before and after and before != after:
        yield f"checkpointed {', '.join(old.checkpointed)} -> {', '.join(new.checkpointed)}"
    elif before != after:
        yield f"{'now' if after else 'no longer'} checkpointed: {', '.join(sorted(before | after))}"


def _collectives(old: Plan, new: Plan) -> Iterator[str]:
    if old.collectives is None or new.collectives is None:
        if old.collectives != new.collectives:
            side = "the baseline" if old.collectives is None else "this run"
            yield f"{side} has no record of the collectives"
        return
    for kind in sorted({*old.collectives, *new.collectives}):
        was, now = (each.get(kind, Traffic(0, 0)) for each in (old.collectives, new.collectives))
        if was.calls != now.calls:
            yield f"{kind}s per step {was.calls} to {now.calls}"
        if was.bytes != now.bytes:
            yield f"{kind} traffic per step {' to '.join(format_apart(was.bytes, now.bytes))}"


def _parameter_lists(old: Plan, new: Plan) -> Iterator[str]:
    for name, label in NAME_LISTS.items():
        before, after = set(getattr(old, name)), set(getattr(new, name))
        for words, names in (("now", after - before), ("no longer", before - after)):
            if names:
                yield f"{words} {label}: {', '.join(sorted(names))}"
