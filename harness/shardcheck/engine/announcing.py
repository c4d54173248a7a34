"""Tells the caller how far a launch of the ranks has come."""

from shardcheck.data.progress import NextModel, Phase, WindingDown
from shardcheck.data.trace import Start, Step
from shardcheck.launch.protocol import announce


class Announcer:
    """Follows the first rank of the first run. Only the main launch has phases of its own."""

    def __init__(self, label: str, steps: int) -> None:
        self._label, self._steps, self._taken = label, steps, 0
        self._is_main = label == Phase.STEPS
        announce(Phase.START_UP if self._is_main else label)

    def note(self, run: int, rank: int, event: object) -> None:
        if (run, rank) != (0, 0):
            return
        if isinstance(event, NextModel):
            self._taken = 0
        self._taken += isinstance(event, Step)
        if isinstance(event, Start | Step) and self._taken < self._steps:
            announce(f"{self._label}: step {self._taken + 1} of {self._steps}")
        elif isinstance(event, WindingDown) and self._is_main:
            self._taken = self._steps
            announce(Phase.WINDING_DOWN)
