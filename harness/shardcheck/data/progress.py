"""How far a script got after its compared steps. See [Note: Winding down]."""

import enum
from dataclasses import dataclass
from typing import Literal

from shardcheck.data.finding import Location

JobPart = Literal["evaluation", "saving", "resuming", "end"]
"""The parts of a job beside its training steps."""
Request = Literal["go on", "save", "stop"]
"""What a framework's loop is asked for after a step. It evaluates and saves before it stops."""


class Phase(enum.StrEnum):
    """What every check announces, beside the labels of its further experiments."""

    IMPORTS = "importing libraries"
    START_UP = "starting the program"
    STEPS = "training with and without FSDP"
    WINDING_DOWN = "winding down"
    JUDGING = "judging"


@dataclass(frozen=True)
class OwnWork:
    """The time that the rank has spent in shardcheck's code since its last step."""

    seconds: float


@dataclass(frozen=True)
class WindingDown:
    """The rank has made the update of the last compared step."""

    after: int
    """The number of that step, counting those that a loss scaler skipped."""


@dataclass(frozen=True)
class NextModel:
    """The step that is under way is the first of another model."""


@dataclass(frozen=True)
class Evaluated:
    """After a step, a model was called without gradients and in eval mode, or between steps."""


@dataclass(frozen=True)
class EvaluationOutput:
    """A glimpse of what a model returned without gradients."""

    step: int
    module: str
    inputs: int
    """A digest."""
    outputs: tuple[tuple[tuple[int, ...], bytes], ...]
    """The shape of each tensor, and a few of its elements as doubles."""
    epsilon: float
    location: Location | None


@dataclass(frozen=True)
class RanDry:
    """A `DataLoader` was made to end its epoch early."""

    location: Location | None
    batches: int | None
    """The length of the whole epoch, if it has one."""
    is_training: bool
    would_be_read_whole: bool
    """Nothing but its end can end the loop over it."""


@dataclass(frozen=True)
class AskedToStop:
    """A framework's loop was ended early."""


@dataclass(frozen=True)
class LastLineRun:
    """Whatever the script's last lines did to the weights counts as part of the next step."""

    closed_steps: int


@dataclass(frozen=True)
class Saving:
    """A save begins or ends. The time between the two is the script's own."""

    is_over: bool


@dataclass(frozen=True)
class Unfinished:
    """Why the script did not get to its end, when that does not count against it."""

    reason: str
    traceback: str = ""
