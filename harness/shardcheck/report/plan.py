"""A wrap plan, for the terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from shardcheck.data.plan import NAME_LISTS, Candidate, Plan, PlanChange, UnitGroup
from shardcheck.data.quantities import counted, format_bytes, format_count
from shardcheck.report.columns import aligned
from shardcheck.report.summary import mesh_of, printable

_MOST_NAMES = 8
_MOST_CANDIDATES = 12
_MARKS = {"added": ("+", "green"), "changed": ("~", "yellow")}


def plan_lines(plan: Plan, changes: Sequence[PlanChange]) -> Iterator[Text]:
    size = f"{format_count(plan.parameters)} parameters in {counted(plan.unit_count, 'unit')}"
    yield Text.assemble(("Plan", "bold"), f"  {size}, on {counted(plan.world_size, 'rank')}")
    if plan.units:
        yield from _tree(plan.units, changes)
        yield Text()
    yield from aligned([Text(label, "dim"), Text(fact)] for label, fact in _facts(plan))
    if plan.candidates:
        yield Text()
        yield Text.assemble(("Which class to wrap", "bold"), "  each with the root")
        yield from _candidates(plan.candidates)


def _tree(groups: Sequence[UnitGroup], changes: Sequence[PlanChange]) -> Iterator[Text]:
    """The table of units. A setting that all units share gets no column: `_facts` says it once."""
    settings = [name for name in ("strategy", "precision") if _shared(groups, name) is None]
    marks = {change.unit: _MARKS[change.kind] for change in changes if change.kind in _MARKS}
    headings = ("unit", "class", "count", "parameters", *settings)
    rows = [[Text(heading, "dim") for heading in headings]]
    for index, group in enumerate(groups):
        name = Text.assemble((_branches(groups, index), "dim"), group.name)
        if group.name in marks:
            sign, colour = marks[group.name]
            name.append(f" {sign}").stylize(colour, -len(f"{group.name} {sign}"))
        cells = [group.kind, f"{group.count:,}", format_count(group.parameters)]
        cells += [getattr(group, setting) for setting in settings]
        rows.append([name, *map(Text, cells)])
    return aligned(rows, right=(2, 3))


def _branches(groups: Sequence[UnitGroup], index: int) -> str:
    """The lines of the tree that are drawn to the left of one group's name."""

    def continues(depth: int) -> bool:
        """Whether another group follows at this depth, under the same parent."""
        later = (group.depth for group in groups[index + 1 :] if group.depth <= depth)
        return next(later, 0) == depth

    if not (depth := groups[index].depth):
        return ""
    trunks = "".join("│  " if continues(outer) else "   " for outer in range(1, depth))
    return trunks + ("├─ " if continues(depth) else "└─ ")


def _shared(groups: Sequence[UnitGroup], setting: str) -> str | None:
    """The value of a setting, if it is the same in all units that have parameters."""
    values: set[str] = {getattr(group, setting) for group in groups if group.parameters}
    return values.pop() if len(values) == 1 else None


def _facts(plan: Plan) -> Iterator[tuple[str, str]]:
    if mesh := mesh_of(plan):
        yield "mesh", printable(mesh)
    for setting in ("strategy", "precision"):
        if value := _shared(plan.units, setting):
            yield setting, value
    if largest := plan.largest:
        share = largest.parameters / max(plan.parameters, 1)
        size = f"{format_count(largest.parameters)} parameters, {share:.0%} of the model"
        yield "largest unit", f"{largest.name}: {size}"
    if plan.checkpointed is not None:
        yield from _labelled("checkpointed", _first_of(plan.checkpointed) or ["nothing"])
    for field, label in NAME_LISTS.items():
        yield from _labelled(label, _first_of(getattr(plan, field)))
    traffic = [
        f"{counted(each.calls, kind)}, {format_bytes(each.bytes)}"
        for kind, each in (plan.collectives or {}).items()
    ]
    nothing = "not recorded" if plan.collectives is None else "no collectives"
    yield from _labelled("each step", traffic or [nothing])


def _first_of(names: Sequence[str]) -> Sequence[str]:
    if len(names) <= _MOST_NAMES:
        return names
    return [*names[: _MOST_NAMES - 1], f"and {len(names) - _MOST_NAMES + 1} more"]


def _labelled(label: str, facts: Sequence[str]) -> Iterator[tuple[str, str]]:
    """One row for each fact, with the label only in the first."""
    return (("" if index else label, fact) for index, fact in enumerate(facts))


def _candidates(candidates: Sequence[Candidate]) -> Iterator[Text]:
    rows = [[Text(heading, "dim") for heading in ("class", "units", "largest unit", "")]]
    for each in candidates[:_MOST_CANDIDATES]:
        name = Text(each.kind, "bold" if each.is_layer else "")
        sizes = Text(f"{each.units:,}"), Text(format_count(each.largest))
        rows.append([name, *sizes, Text(each.remarks)])
    yield from aligned(rows, right=(1, 2))
    if rest := candidates[_MOST_CANDIDATES:]:
        yield Text(f"  and {len(rest)} more, which --json lists", "dim")
