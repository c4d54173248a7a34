"""Shows how far a job has come, and keeps the time that each of its phases takes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.text import Text

from shardcheck.data.progress import Phase
from shardcheck.report.columns import aligned


class Progress:
    """A job announces "phase" or "phase: detail". `show` gets one at most every `interval` s."""

    def __init__(self, show: Callable[[str], None], interval: float = 0.0) -> None:
        self._show, self._interval = show, interval
        self._phase: str = Phase.IMPORTS
        self._started = self._phase_started = self._shown_at = time.monotonic()
        self._seconds: dict[str, float] = defaultdict(float)

    def __call__(self, announcement: str) -> None:
        now = self._begin(announcement.partition(": ")[0])
        if now - self._shown_at >= self._interval:
            self._shown_at = now
            self._show(announcement)

    def _begin(self, phase: str) -> float:
        now = time.monotonic()
        self._seconds[self._phase] += now - self._phase_started
        self._phase, self._phase_started = phase, now
        return now

    def table(self, own_seconds: float) -> Iterator[Text]:
        """`own_seconds` is the part of the steps that the first rank spent in shardcheck's code."""
        total = self._begin(self._phase) - self._started
        rows = []
        for phase, seconds in (*self._seconds.items(), ("in all", total)):
            rows.append([Text(f"{seconds:.1f} s"), Text(phase)])
            if phase == Phase.STEPS:
                own = "  of that, in shardcheck's recording and comparing"
                rows.append([Text(f"{own_seconds:.1f} s", "dim"), Text(own, "dim")])
        return iter(aligned(rows, right=[0]))
