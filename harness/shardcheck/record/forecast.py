"""Runs a scheduler ahead in a fork, since a copy would share the user's functions and state."""

import contextlib
import json
import os
import signal
import warnings
from collections.abc import Iterator

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from shardcheck.record.probes.numbers import as_number

_POINTS = 200
# A scheduler that cannot jump ahead is followed for this many calls.
_MOST_CALLS = 20_000
_SECONDS = 3


def largest_rate(scheduler: object) -> float:
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    return max((as_number(group.get("lr")) or 0.0 for group in groups), default=0.0)


def forecast(scheduler: LRScheduler, steps: range, pace: int) -> list[tuple[int, float]]:
    """Some of these steps with their rates, at `pace` calls a step. The first has today's rate."""
    read, write = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork beside threads.
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os.write(write, json.dumps(list(_run_ahead(scheduler, steps, pace))).encode())
        finally:
            os._exit(0)
    os.close(write)
    with os.fdopen(read, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):  # The program may reap children itself.
        os.waitpid(child, 0)
    return [(step, rate) for step, rate in json.loads(answer or "[]")]


def _run_ahead(scheduler: LRScheduler, steps: range, pace: int) -> Iterator[tuple[int, float]]:
    can_jump = type(scheduler) is LambdaLR
    steps = steps if can_jump else steps[: _MOST_CALLS // pace]
    stride = len(steps) // _POINTS + 1
    for step in steps[::stride]:
        yield step, largest_rate(scheduler)
        if can_jump:
            scheduler.last_epoch += stride * pace - 1
        with contextlib.suppress(ValueError):  # OneCycleLR has ended, and keeps its last rate.
            for _ in range(1 if can_jump else stride * pace):
                scheduler.step()
