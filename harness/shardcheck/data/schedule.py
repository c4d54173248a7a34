"""What happens around an optimizer's step: schedules, clips, loss scalers and clearing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardcheck.data.finding import Location
from shardcheck.data.topology import Region


class Share(NamedTuple):
    ranks: frozenset[int]
    """Those among which FSDP or a DTensor spreads the parameter."""
    region: Region


@dataclass(frozen=True)
class Shares:
    """What a rank holds of each parameter that is spread over several ranks."""

    by_name: Mapping[str, Share]


@dataclass(frozen=True)
class SchedulerStepped:
    """The program called a scheduler's `step`."""

    step: int
    scheduler: int
    """Its number, in the order in which the rank first used its schedulers."""
    updates: int
    """How many steps its own optimizer has taken."""
    kind: str
    argument: float | None
    """A metric such as the loss, or an epoch."""
    rate: float
    """The largest of its optimizer's rates after the call."""
    half_period: int | None
    """The number of calls after which a cosine schedule climbs again."""
    location: Location | None


@dataclass(frozen=True)
class RatesSent:
    """A broadcast followed a scheduler's step, so one rank may be scheduling for all."""


@dataclass(frozen=True)
class JobLength:
    """How many optimizer steps the loops of a script will take, according to their source."""

    steps: int
    may_end_sooner: bool


@dataclass(frozen=True)
class Forecast:
    """The rates that a scheduler will give if it goes on as it began."""

    scheduler: int
    length: JobLength
    rates: Sequence[tuple[int, float]]
    """Evenly spaced steps, each with its rate. They may stop short of the job's end."""


@dataclass(frozen=True)
class Uncleared:
    """Parameters that began each backward of a step with the gradient of an earlier step."""

    step: int
    names: frozenset[str]


@dataclass(frozen=True)
class Clipped:
    """A call of one of torch's functions that clip gradients by a norm."""

    step: int
    names: frozenset[str]
    is_of_all: bool
    """It covers every gradient that the rank has."""
    max_norm: float
    norm: float | None
    """None for a DTensor, which has yet to be reduced over the ranks of `mesh`."""
    mesh: frozenset[int]
    location: Location | None

    @property
    def can_bite(self) -> bool:
        """A program that only wants the norm for its log passes a limit that none reaches."""
        return self.max_norm < 1e6


@dataclass(frozen=True)
class NormTaken:
    """Between backward and the optimizer, the program reduced a gradient to a number."""


@dataclass(frozen=True)
class OverflowChecked:
    """A loss scaler decided whether to skip an optimizer's step."""

    kind: str
    names: frozenset[str]
    groups: frozenset[tuple[int, ...]]
    """The members of each collective through which its flag may have passed."""
    location: Location | None
    is_for_fused: bool = False
    """The optimizer unscales by itself, so the flag was made without `unscale_`."""
