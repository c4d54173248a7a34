"""Tries set-ups, the cheapest first, until one fits and passes.

A dry run of a large model takes seconds, and there are up to a hundred set-ups. So most are ruled
out by an estimate. The chosen one always has a dry run and a check of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shardcheck.data.fit import Choice, Cost, Option
from shardcheck.data.memory import Part
from shardcheck.plan.fit.estimates import base_of, cost_of, peak_of
from shardcheck.plan.fit.space import Cluster
from shardcheck.plan.rank import DryRun

_DOUBT = 1.05
"""An estimate of up to this many times the limit may be wrong, so it is simulated."""
_SHOWN = 3
"""How many of the cheaper set-ups, and of the runners-up, a report has."""


class Trials(Protocol):
    def simulate(self, choice: Choice) -> DryRun:
        """It is made once for each choice."""

    def failure(self, choice: Choice) -> str | None:
        """Why the choice does not train a tiny model correctly, if it does not."""


@dataclass
class Search:
    trials: Trials
    cluster: Cluster
    limit: int
    choices: Sequence[Choice]
    """Of one version of FSDP. Those with the coarsest units come first."""
    tried: list[Option] = field(default_factory=list)
    broken: dict[Choice, str] = field(default_factory=dict)
    """By base. What makes a set-up train wrongly is its units or its checkpointing."""

    @property
    def chosen(self) -> Option | None:
        return next((each for each in self.tried if each.outcome == "chosen"), None)

    def run(self) -> None:
        if (first := self._simulated(base_of(self.choices[0]))) is None:
            return
        costs = {choice: cost_of(choice, first, self.cluster) for choice in self.choices}
        coarsest = self.choices[0].classes

        def order(choice: Choice) -> tuple[object, ...]:
            return costs[choice].seconds, choice.classes != coarsest, choice.replicas

        for choice in sorted(self.choices, key=order):
            if chosen := self.chosen:
                if len(self._runners_up()) == _SHOWN:
                    return
                if choice.classes == chosen.choice.classes:
                    self.tried += self._estimated(choice, costs[choice])
            elif choice.classes == coarsest or self._finer_units_may_help(choice):
                self.tried += map(self._settled, self._estimated(choice, costs[choice]))

    def shown(self) -> list[Option]:
        """The last cheaper ones that were ruled out, the chosen one and its runners-up."""
        cheaper = self.tried[: self.tried.index(self.chosen)] if self.chosen else self.tried
        failing = [each for each in cheaper if each.outcome == "fails"]
        over = _each_leaner(each for each in cheaper if each.outcome == "over")
        return [*over[-_SHOWN:], *failing, *filter(None, [self.chosen]), *self._runners_up()]

    def estimate(self, choice: Choice, scales: Mapping[Part, float] = {}) -> int | None:
        base = self._simulated(base_of(choice))
        return peak_of(choice, base, self.cluster.tp, scales) if base else None

    def least_divisor(self, choice: Choice, parts: Iterable[Part]) -> int | None:
        """The power of two by which these parts must shrink for the choice to fit."""
        for divisor in (1 << power for power in range(1, 9)):
            peak = self.estimate(choice, dict.fromkeys(parts, 1 / divisor))
            if peak and peak * _DOUBT <= self.limit:
                return divisor
        return None

    def _runners_up(self) -> list[Option]:
        """One that costs more is of interest only if it leaves more room."""
        if (chosen := self.chosen) is None:
            return []
        return _each_leaner(self.tried[self.tried.index(chosen) :])[1:]

    def _finer_units_may_help(self, choice: Choice) -> bool:
        """At best they gather next to nothing, and halve what a recomputation holds."""
        coarse = replace(choice, classes=self.choices[0].classes)
        scales: dict[Part, float] = {"gathered": 0.3}
        if choice.checkpointing:
            scales["activations"] = 0.5
        best = self.estimate(coarse, scales)
        return best is None or best <= self.limit

    def _estimated(self, choice: Choice, cost: Cost) -> Iterator[Option]:
        """Nothing if set-ups like this one are known not to work."""
        if base_of(choice) not in self.broken and (peak := self.estimate(choice)) is not None:
            outcome = "fits" if peak <= self.limit else "over"
            yield Option(choice, cost, peak, choice == base_of(choice), outcome)  # type: ignore[arg-type]

    def _settled(self, option: Option) -> Option:
        choice = option.choice
        if option.peak_bytes > _DOUBT * self.limit:
            return option
        run = self.trials.simulate(choice)
        if run.memory is None:
            return replace(option, outcome="fails", failure=_failure_of(run))
        option = replace(option, peak_bytes=run.memory.needed_bytes, is_simulated=True)
        if option.peak_bytes > self.limit:
            return replace(option, outcome="over")
        if failure := self.trials.failure(choice):
            self.broken[base_of(choice)] = failure
            return replace(option, outcome="fails", failure=failure)
        return replace(option, outcome="chosen")

    def _simulated(self, base: Choice) -> DryRun | None:
        run = self.trials.simulate(base)
        if run.memory is None:
            self.broken[base] = _failure_of(run)
            return None
        return run


def _failure_of(run: DryRun) -> str:
    assert run.failure is not None
    return f"its dry run stopped: {run.failure.error.splitlines()[0]}"


def _each_leaner(options: Iterable[Option]) -> list[Option]:
    """Those whose peak is at least a twentieth below that of all before them."""
    kept: list[Option] = []
    for option in options:
        if not kept or option.peak_bytes * _DOUBT < kept[-1].peak_bytes:
            kept.append(option)
    return kept
