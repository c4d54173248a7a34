"""The learning rates of each step, and what sets them."""

import os
from collections import Counter
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, SequentialLR

from shardcheck.data.events import Collective
from shardcheck.data.facts import Rates
from shardcheck.data.schedule import Forecast, RatesSent, SchedulerStepped
from shardcheck.patching import Function, override, patch
from shardcheck.patching.user_code import current_user_line, stack
from shardcheck.record.forecast import forecast, largest_rate
from shardcheck.record.loops import Line, is_in_a_phase, job_length, running_lines
from shardcheck.record.probes.numbers import as_number
from shardcheck.record.probes.probe import Probe

# By this step, two whole steps have shown how often the loop calls backward and its schedulers.
_FORECAST_STEP = 3


class RateProbe(Probe):
    """Notes each parameter's learning rate at each step."""

    def before_update(self, optimizer: Optimizer) -> None:
        rates, are_below_base = {}, False
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), int | float | Tensor):
                rate = float(group["lr"])
                rates.update(dict.fromkeys(group["params"], rate))
                are_below_base |= rate < float(group.get("initial_lr") or 0)
        handles = ((name, each.handle) for name, each in self.inventory.parameters.items())
        if by_name := {name: rates[handle] for name, handle in handles if handle in rates}:
            self.emit(Rates(self.step, by_name, are_below_base))


@dataclass
class _Watched:
    scheduler: LRScheduler
    number: int
    built_at: tuple[Line, ...]
    calls: Counter[int] = field(default_factory=Counter)
    """By step."""
    is_predictable: bool = True


class SchedulerProbe(Probe):
    """Notes each call of a scheduler, and where a schedule will be by the end of a long job."""

    def set_up(self) -> None:
        self._watched: dict[int, _Watched] = {}
        # Counted by the step, and by the lines that lead to the call.
        self._backwards = Counter[tuple[int, tuple[Line, ...]]]()
        self._updates = Counter[int]()
        self._updated: set[int] = set()
        """In this step, in which a wrapper and the optimizer inside it count once."""
        self._process = os.getpid()
        self._is_stepping = self._has_just_stepped = False

        def subclassed(kind: Any, /, **options: object) -> None:
            super(LRScheduler, kind).__init_subclass__(**options)  # type: ignore[misc]
            self._watch(kind)

        self._watch(LRScheduler)
        override(LRScheduler, "__init_subclass__", classmethod(subclassed))

    @property
    def schedulers(self) -> list[LRScheduler]:
        return [each.scheduler for each in self._watched.values()]

    def _watch(self, kind: type[LRScheduler]) -> None:
        """A subclass that overrides `step`, as ReduceLROnPlateau does, need not call its base's."""
        if isinstance(vars(kind).get("step"), FunctionType):
            patch(kind, "step", self._step)
        for subclass in kind.__subclasses__():
            self._watch(subclass)

    def _step(self, original: Function, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A scheduler may step others, and the fork that makes a forecast must send nothing.
        if torch.compiler.is_compiling() or self._is_stepping or os.getpid() != self._process:
            return original(scheduler, *args, **kwargs)
        self._is_stepping = True
        try:
            result = original(scheduler, *args, **kwargs)
        finally:
            self._is_stepping = False
        with self.own_code():
            if id(scheduler) not in self._watched:
                # Where the first call is not the constructor's, the loops around it are left out.
                watched = _Watched(scheduler, len(self._watched), running_lines())
                self._watched[id(scheduler)] = watched
            is_being_built = any(frame.f_code.co_name == "_initial_step" for frame in stack())
            if self._backwards and not is_being_built:
                self._note(self._watched[id(scheduler)], [*args, *kwargs.values()])
        return result

    def _note(self, watched: _Watched, arguments: list[object]) -> None:
        scheduler, self._has_just_stepped = watched.scheduler, True
        argument = next((each for each in map(as_number, arguments) if each is not None), None)
        watched.calls[self.step] += 1
        if self.step < _FORECAST_STEP and (argument is not None or is_in_a_phase()):
            watched.is_predictable = False
        key = _key(getattr(scheduler, "optimizer", None))
        fact = SchedulerStepped(
            step=self.step,
            scheduler=watched.number,
            updates=self._updates[key] + (key in self._updated),
            kind=type(scheduler).__name__,
            argument=argument,
            rate=largest_rate(scheduler),
            half_period=_half_period(scheduler),
            location=current_user_line(),
        )
        self.emit(fact)

    def start_next_model(self) -> None:
        super().start_next_model()
        self._backwards.clear()
        for watched in self._watched.values():
            watched.calls.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        self._updated.add(_key(optimizer))

    def after_step(self) -> None:
        self._updates.update(self._updated)
        self._updated.clear()

    def before_collective(self, call: Collective) -> None:
        if self._has_just_stepped and call.operation == "broadcast":
            self.emit_once(RatesSent())

    def before_forward(self) -> None:
        self._has_just_stepped = False

    def before_backward(self) -> None:
        if self.step > _FORECAST_STEP:
            return
        lines = running_lines()
        is_first = all(step != self.step for step, _ in self._backwards)
        self._backwards[self.step, lines] += 1
        passes = self._backwards[1, lines]
        if self.step == _FORECAST_STEP and is_first and 0 < passes == self._backwards[2, lines]:
            for watched in self._watched.values() if dist.get_rank() == 0 else ():
                self._forecast(watched, passes)

    def _forecast(self, watched: _Watched, passes: int) -> None:
        pace = watched.calls[1]
        if not (watched.is_predictable and 0 < pace == watched.calls[2]):
            return
        length = job_length(self.step, passes, watched.built_at)
        if length and length.steps > self.step:
            rates = forecast(watched.scheduler, range(self.step, length.steps + 1), pace)
            self.emit(Forecast(watched.number, length, rates))


def _key(optimizer: object) -> int:
    """Equal for an optimizer and a library's wrapper of it, which has the same groups."""
    groups = getattr(optimizer, "param_groups", ())
    return next((id(each) for group in groups for each in group.get("params", ())), 0)


def _half_period(scheduler: object) -> int | None:
    """That of a cosine, also where it comes last in a SequentialLR, as after a warm-up."""
    if type(scheduler) is SequentialLR:
        last = _half_period(scheduler._schedulers[-1])
        return None if last is None else last + max(scheduler._milestones, default=0)
    return scheduler.T_max if type(scheduler) is CosineAnnealingLR else None
