"""The time that a script gets to wind down in. See [Note: Winding down]."""

import math
import time

from shardcheck.data.progress import NextModel, Saving, WindingDown
from shardcheck.data.trace import Step

SECONDS = 7.5
"""Beside the script's own saves. Telling a hang at the last moment takes up to 2 s more."""
_TRAINING_SECONDS = 5.0
"""A loop that still takes steps by then is not about to end."""


class Budget:
    """Follows the events of the first run's ranks."""

    def __init__(self) -> None:
        self._started_at = math.inf
        self._is_still_training = False
        self._saving: set[int] = set()
        self._paused_at = 0.0

    def note(self, rank: int, event: object) -> None:
        now = time.monotonic()
        match event:
            case WindingDown() if rank == 0:
                self._started_at = now
            case NextModel() if rank == 0:
                self._started_at, self._is_still_training = math.inf, False
            case Step():
                self._is_still_training = now > self._started_at + _TRAINING_SECONDS
            case Saving(is_over=False):
                self._paused_at = self._paused_at if self._saving else now
                self._saving.add(rank)
            case Saving(is_over=True):
                self._saving.discard(rank)
                if not self._saving:
                    self._started_at += now - max(self._paused_at, min(now, self._started_at))

    @property
    def is_spent(self) -> bool:
        is_late = time.monotonic() > self._started_at + SECONDS
        return self._is_still_training or (is_late and not self._saving)
