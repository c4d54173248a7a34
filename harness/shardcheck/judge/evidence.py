"""The traces of a check, and what the checks and the causes both read from them."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from shardcheck.data.facts import OptimizerSeen, ParamsWithGrad, Unmirrored, Untied, Wrapped
from shardcheck.data.finding import Location
from shardcheck.data.layout import Layout
from shardcheck.data.topology import Topology
from shardcheck.data.trace import Comparison, Difference, Point, Step, Trace


@dataclass(frozen=True)
class Expectations:
    steps: int
    unused: Collection[str] = ()
    is_third_party: bool = False
    """A script or a stock architecture, whose author could declare nothing to us."""
    is_script: bool = False

    def is_unused(self, name: str) -> bool:
        return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in self.unused)


@dataclass(frozen=True)
class Mismatch:
    """The tensors that differ by more than rounding at one point, the worst first."""

    point: Point
    step: int
    differences: Mapping[str, Difference]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.differences)

    @property
    def is_of_gradients(self) -> bool:
        return self.point != "update"


@dataclass(frozen=True)
class Resumption:
    after: int
    until_saved: Trace
    restored: Trace | None
    """None if saving failed."""


@dataclass(frozen=True)
class Evidence:
    fsdp: Trace
    reference: Trace
    expected: Expectations
    control: "Evidence | None" = None
    """The reference against itself, run only when a difference has no explanation."""
    joined: "Evidence | None" = None
    """One process on the joined batch, against the reference."""
    resumption: Resumption | None = None
    in_train_mode: Trace | None = None
    """The FSDP run again, only when checkpointing seems to be switched on in vain."""

    @property
    def layout(self) -> Layout:
        return self.fsdp.layout

    @property
    def world_size(self) -> int:
        return len(self.fsdp.ranks)

    @property
    def topology(self) -> Topology:
        return self.fsdp.topology

    @property
    def version(self) -> int | None:
        return self.layout.units[0].settings.version if self.layout.units else None

    @cached_property
    def taken(self) -> dict[int, tuple[Step, ...]]:
        """The FSDP run's steps by number, without those that a loss scaler skipped."""
        steps = enumerate(self.fsdp.steps, start=1)
        return {number: ranks for number, ranks in steps if not all(s.skipped for s in ranks)}

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Those that say something about FSDP."""
        if self.reference.first(Unmirrored) or self.fsdp.first(Unmirrored) or self.is_erratic:
            return []
        until = self.other_inputs_from or math.inf
        return [each for each in self.all_comparisons if each.step < until]

    @cached_property
    def compared_steps(self) -> list[int]:
        updates = (each for each in self.comparisons if each.point == "update" and each.compared)
        return [each.step for each in updates if each.step in self.taken]

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        return self._mismatches_in(self.comparisons)

    @property
    def divergence(self) -> Mismatch | None:
        """The first mismatch. Later ones may merely follow from it."""
        return self.mismatches[0] if self.mismatches else None

    @property
    def wrapped_at(self) -> Location | None:
        """The line of a script that first applies FSDP."""
        wrapped = self.fsdp.first(Wrapped)
        return wrapped.location if wrapped and self.expected.is_script else None

    @property
    def never_stepped(self) -> bool:
        """A script ended with no optimizer step, and changed no weight by hand either."""
        return self.expected.is_script and not (self.fsdp.first(OptimizerSeen) or self.moved)

    @property
    def went_wrong(self) -> bool:
        return bool(self.mismatches) or not self.fsdp.finished

    @property
    def is_erratic(self) -> bool:
        """Two runs without FSDP differ too."""
        return self.control is not None and bool(self.control.mismatches)

    @cached_property
    def other_inputs_from(self) -> int | None:
        """The step at which the runs parted, if by then they had been given different data."""
        mismatches = self._mismatches_in(self.all_comparisons)
        until = mismatches[0].step if mismatches else 0
        pairs = list(zip(self.fsdp.steps, self.reference.steps, strict=False))
        ours, theirs = pairs[until - 1] if 0 < until <= len(pairs) else ((), ())
        differ = any(a.inputs != b.inputs for a, b in zip(ours, theirs, strict=True))
        return until if differ else None

    @cached_property
    def all_comparisons(self) -> list[Comparison]:
        skipped = set(range(1, len(self.fsdp.steps) + 1)) - set(self.taken)
        return [
            each
            for each in self.reference.of_rank(0, Comparison)
            if not (each.step in skipped and each.point in ("backward", "step"))
        ]

    def counted(self, comparison: Comparison) -> dict[str, Difference]:
        """A parameter outside the units may still be averaged by hand, after backward."""
        if comparison.point == "start":
            return {}
        found = comparison.differences.items()
        return {n: d for n, d in found if comparison.point != "backward" or self.unit_of(n)}

    def _mismatches_in(self, comparisons: Iterable[Comparison]) -> list[Mismatch]:
        mismatches = []
        for each in comparisons:
            if real := [pair for pair in self.counted(each).items() if not pair[1].is_noise]:
                real.sort(key=lambda pair: -pair[1].in_tolerances)
                mismatches.append(Mismatch(each.point, each.step, dict(real)))
        return mismatches

    def mismatched(self, *points: Point) -> set[str]:
        return {name for each in self.mismatches if each.point in points for name in each.names}

    def unit_of(self, name: str) -> str | None:
        parameter = self.layout.parameters.get(name)
        return parameter.unit if parameter else None

    @cached_property
    def trainable(self) -> list[str]:
        return [name for name, p in self.layout.parameters.items() if p.trainable and p.numel]

    @cached_property
    def with_gradient(self) -> set[str]:
        """In the FSDP run. Zeros do not count: FSDP1 fills them in for unused parameters."""
        steps = (step for ranks in self.fsdp.steps for step in ranks)
        norms = (pair for step in steps for pair in (*step.reduced.items(), *step.applied.items()))
        return {name for name, norm in norms if norm}

    @cached_property
    def in_use(self) -> set[str]:
        """The parameters that backward reaches, with or without FSDP."""
        reached = self.with_gradient.union(
            *(each.names for each in self.reference.each(ParamsWithGrad))
        )
        if len(self.reference.steps) < len(self.fsdp.steps):
            # With no reference to ask, a zero may be a true gradient.
            reached.update(*(step.reduced for ranks in self.fsdp.steps for step in ranks))
        return reached

    @cached_property
    def moved(self) -> set[str]:
        steps = (step for ranks in self.fsdp.steps for step in ranks)
        return {name for step in steps for name, distance in step.moved.items() if distance}

    @cached_property
    def untied(self) -> set[str]:
        """What is left of a broken tie can look like any other fault."""
        return {name for fact in self.fsdp.each(Untied) for name in fact.names}

    @cached_property
    def held(self) -> set[str]:
        """By some optimizer of the FSDP run."""
        return {name for seen in self.fsdp.each(OptimizerSeen) for name in seen.settings}
