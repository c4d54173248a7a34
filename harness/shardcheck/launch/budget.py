"""The time that a script gets to wind down in. See [Note: Winding down]."""

import math
import time

from shardcheck.data.progress import NextModel, Saving, WindingDown

SECONDS = 7.5
"""Beside the script's own saves. Telling a hang at the last moment takes up to 2 s more."""


class Budget:
    """Follows the events of the first run's ranks."""

    def __init__(self) -> None:
        self._started_at = math.inf
        self._saving: set[int] = set()
        self._paused_at = 0.0

    def note(self, rank: int, event: object) -> None:
        now = time.monotonic()
        match event:
            case WindingDown() if rank == 0:
                self._started_at = now
            case NextModel() if rank == 0:
                self._started_at = math.inf
            case Saving(is_over=False):
                self._paused_at = self._paused_at if self._saving else now
                self._saving.add(rank)
            case Saving(is_over=True):
                self._saving.discard(rank)
                if not self._saving:
                    self._started_at += now - max(self._paused_at, min(now, self._started_at))

    @property
    def is_spent(self) -> bool:
        return time.monotonic() > self._started_at + SECONDS and not self._saving
