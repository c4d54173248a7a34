"""The time that a script gets to wind down in. See [Note: Winding down]."""

import math
import os
import time
from collections import Counter

from shardcheck.data.facts import Unmirrored
from shardcheck.data.progress import NextModel, Saving, WindingDown
from shardcheck.data.trace import Comparison, Start, Step

_SECONDS = 9.0
"""Beside the script's own saves. Telling a hang at the last moment takes up to 2 s more."""
_MOST_SLOWDOWN = 4


class Budget:
    """Follows the events of both runs, which have `processes` ranks together."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._started_at = self._paused_at = math.inf
        self._saving: set[int] = set()
        self._steps = Counter[tuple[int, int]]()
        self._compared_steps = math.inf
        self._has_a_reference = self._has_failed = False

    def note(self, run: int, rank: int, event: object) -> None:
        now = time.monotonic()
        match event:
            case Step():
                self._steps[run, rank] += 1
            case NextModel():
                self._steps[run, rank] = 0
                if (run, rank) == (0, 0):
                    self._started_at = math.inf
                elif (run, rank) == (1, 0):  # The comparisons come from this rank.
                    self._compared_steps = math.inf
            case Comparison(point="update") if event.step <= self._compared_steps:
                self._has_failed |= not all(each.is_noise for each in event.differences.values())
            case Unmirrored():
                self._has_a_reference = False
            case _ if run:
                pass
            case Start() if not self._steps:
                self._has_a_reference = event.layout.is_plain_fsdp(self._processes // 2)
            case WindingDown() if rank == 0:
                self._started_at, self._compared_steps = now, event.after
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
        is_late = elapsed > _SECONDS and elapsed > _SECONDS * self._slowdown
        return not self._saving and (is_late or self._is_pointless)

    @property
    def _is_pointless(self) -> bool:
        """The compared steps are over and have failed, and the user is waiting to hear that."""
        are_over = min(self._steps.values(), default=0) >= self._compared_steps
        return self._has_a_reference and self._has_failed and are_over

    @property
    def _slowdown(self) -> float:
        """On a busy machine, as under `pytest -n`, a script should get as far as on an idle one."""
        others = (os.getloadavg()[0] - self._processes) / (os.cpu_count() or 1)
        return min(others, _MOST_SLOWDOWN)
