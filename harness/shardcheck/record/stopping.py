"""When a rank stops running its program."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from shardcheck.data.progress import Request

# `GradScaler` starts at a scale of 2**16, and skips a step each time it has to halve the scale.
# A run that has skipped more steps than this is not going to train.
MOST_SKIPPED_STEPS = 32


class StopPolicy:
    """Lets the program run to its own end.

    `taken` counts the steps that updated the weights, and `skipped` those that a scaler skipped.
    """

    is_winding_down = False
    may_reach_the_end = False
    """Whether the script has been let past the steps that the user asked for, for good."""

    def is_due(self, taken: int, skipped: int) -> bool:
        """Whether the rank ends after that many steps."""
        return False

    def request(self) -> Request:
        """What to ask of a framework that has just taken a step."""
        return "go on"

    def is_next_model(self, module: nn.Module) -> bool:
        """Whether training this module would start the count of steps again."""
        return False

    def before_backward(self, called: Collection[nn.Module]) -> None:
        """`called` are the modules that the loop has called with gradients in this step."""

    def start_next_model(self) -> None: ...

    def after_update(self, taken: int, skipped: int) -> None:
        """Called as soon as a step is known to count, and again when it closes."""


@dataclass
class StopAfter(StopPolicy):
    """Ends the rank after this many steps, wherever the program is."""

    steps: int

    def is_due(self, taken: int, skipped: int) -> bool:
        return taken >= self.steps or skipped > MOST_SKIPPED_STEPS
