"""When a rank stops running its program."""

from dataclasses import dataclass

# `GradScaler` starts at a scale of 2**16, and skips a step each time it has to halve the scale.
# A run that has skipped more steps than this is not going to train.
_MOST_SKIPPED_STEPS = 32


class StopPolicy:
    """Lets the program run to its own end."""

    def is_due(self, taken: int, skipped: int) -> bool:
        """`taken` counts the steps that updated the weights, `skipped` those a scaler skipped."""
        return False


@dataclass(frozen=True)
class StopAfter(StopPolicy):
    """Ends the rank after this many steps, wherever the program is."""

    steps: int

    def is_due(self, taken: int, skipped: int) -> bool:
        return taken >= self.steps or skipped > _MOST_SKIPPED_STEPS
