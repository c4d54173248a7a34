"""The time that a script gets to wind down in. See [Note: Winding down]."""

import math
import os
import time

from shardcheck.data.progress import NextModel, Saving, WindingDown

_SECONDS = 9.0
"""Beside the script's own saves. Telling a hang at the last moment takes up to 2 s more."""
_MOST_STRETCH = 4


class Budget:
    """Follows the events of the first run's ranks. Both runs have `processes` ranks together."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._started_at = self._paused_at = math.inf
        self._saving: set[int] = set()

    def note(self, rank: int, event: object) -> None:
        now = time.monotonic()
        match event:
            case WindingDown() if rank == 0:
                self._started_at = now
            case NextModel() if rank == 0:
                self._started_at = math.inf
            case Saving(is_over=False):
                self._paused_at = min(self._paused_at, now)
                self._saving.add(rank)
            case Saving(is_over=True):
                self._saving.discard(rank)
                if not self._saving:
                    self._started_at += max(0.0, now - max(self._paused_at, self._started_at))
                    self._paused_at = math.inf

    @property
    def is_spent(self) -> bool:
        elapsed = time.monotonic() - self._started_at
        return not self._saving and elapsed > _SECONDS and elapsed > _SECONDS * self._stretch

    @property
    def _stretch(self) -> float:
        """On a busy machine, as under `pytest -n`, a script should get as far as on an idle one."""
        others = (os.getloadavg()[0] - self._processes) / (os.cpu_count() or 1)
        return min(others, _MOST_STRETCH)
