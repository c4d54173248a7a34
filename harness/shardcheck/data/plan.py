"""A wrap plan, as plain data: what FSDP built, and what one step sends."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from shardcheck.data.parallelism import Parallelism

ROOT = "(root)"
DRY_RUN = "fake"
"""The backend of a report for which no real rank ran."""
NAME_LISTS = {"outside": "in no unit", "ignored": "ignored", "tied": "tied", "frozen": "frozen"}
"""The fields of a Plan that list parameters, and what each says of them."""


@dataclass(frozen=True)
class UnitGroup:
    """Units that differ only in an index, as repeated layers do."""

    name: str
    """`ROOT`, or a path in which `*` stands for every index and `{0-3,7}` for some."""
    kind: str
    count: int
    parameters: int
    """The number of elements in each unit, without those of the units nested in it."""
    strategy: str
    """Empty, like the precision, for a unit that has no parameters of its own."""
    precision: str
    depth: int = field(default=0, compare=False)
    """The number of units around it."""


@dataclass(frozen=True)
class Traffic:
    """One kind of collective. Its bytes are those of the whole tensors, not of a rank's share."""

    calls: int
    bytes: int


@dataclass(frozen=True)
class Candidate:
    """What wrapping one class, and the root, would give."""

    kind: str
    units: int
    largest: int
    """The number of parameter elements in the largest unit."""
    is_layer: bool
    """Its modules are the model's repeated layers: the usual choice."""
    in_use: bool
    splits_tie: bool

    @property
    def remarks(self) -> str:
        remarks = {
            "repeated layer: the usual choice": self.is_layer,
            "in use": self.in_use,
            "splits a tied parameter": self.splits_tie,
        }
        return "; ".join(remark for remark, applies in remarks.items() if applies)


@dataclass(frozen=True)
class Plan:
    world_size: int
    parameters: int
    units: tuple[UnitGroup, ...]
    """Each group comes right before those inside it."""
    tied: tuple[str, ...] = ()
    """For each tied parameter, its names joined by " = "."""
    frozen: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()
    """The parameters in no unit, other than the ignored ones."""
    collectives: Mapping[str, Traffic] | None = None
    """The collectives of one step, by kind. None if no step could be recorded."""
    candidates: tuple[Candidate, ...] = field(default=(), compare=False)
    parallelism: Parallelism = field(default_factory=Parallelism, compare=False)
    checkpointed: tuple[str, ...] | None = None
    """The outermost modules that backward recomputes. None if that was not recorded."""

    @property
    def unit_count(self) -> int:
        return sum(group.count for group in self.units)

    @property
    def largest(self) -> UnitGroup | None:
        return max(self.units, key=lambda group: group.parameters, default=None)

    def to_dict(self) -> dict[str, Any]:
        unit = self.largest
        largest = {"name": unit.name, "parameters": unit.parameters} if unit else None
        return {**asdict(self, dict_factory=_with_lists), "largest_unit": largest}


@dataclass(frozen=True)
class PlanChange:
    """One difference from the baseline."""

    text: str
    unit: str | None = None
    """The name of the group that it concerns: in the new plan, unless it was removed."""
    kind: Literal["added", "removed", "changed"] = "changed"


def _with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in items}
