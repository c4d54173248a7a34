"""Runs a scheduler ahead in a fork, since a copy would share the user's functions and state."""

import contextlib
from collections.abc import Iterator

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from shardcheck.record.fork import yielded_in_fork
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
    # All points come at once: a part of them would look like a schedule that ends early.
    found = yielded_in_fork(lambda: [list(_run_ahead(scheduler, steps, pace))], _SECONDS)
    return found[0] if found else []


def rates_ahead(scheduler: LRScheduler) -> list[float]:
    """The rate after each of its next calls. Empty for one that needs an argument."""

    def step_on() -> Iterator[list[float]]:
        rates = []
        with contextlib.suppress(ValueError):  # OneCycleLR has ended.
            for _ in range(_MOST_CALLS // 4):
                scheduler.step()
                rates.append(largest_rate(scheduler))
        yield rates

    return next(iter(yielded_in_fork(step_on, _SECONDS)), [])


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
