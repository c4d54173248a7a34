"""When a rank stops running its program."""

from dataclasses import dataclass

# A loss scaler halves its way down from 2**16 before it takes a step.
_MOST_SKIPPED_STEPS = 32


class StopPolicy:
    """Lets the program run to its own end."""

    def is_due(self, taken: int, skipped: int) -> bool:
        """`taken` counts the steps that changed the weights, `skipped` those of a loss scaler."""
        return False


@dataclass(frozen=True)
class StopAfter(StopPolicy):
    """Ends the rank, wherever the program is."""

    steps: int

    def is_due(self, taken: int, skipped: int) -> bool:
        return taken >= self.steps or skipped > _MOST_SKIPPED_STEPS
