"""Brings a script from its last compared step to its evaluation, its save and its last lines.

[Note: Winding down]
A job may be set to train for days, and what matters most comes at its end. So after the compared
steps it is hurried along:

    the loop                                how it ends
    of Trainer, Lightning or torchtitan     it is asked to evaluate, save and stop; see `Request`
    over a `DataLoader`                     after a few more steps, each epoch ends early
    any other                               it does not, and the watchdog's time budget cuts it

The recorder and the lock-step go on meanwhile, so that both runs save the same weights and start a
second model from the same state. Their events stay out of a `Trace`, except through `whole`. All
ranks of both runs must end a loop at the same batch, so no rank decides by its own clock.
"""

import dis
import inspect
import itertools
import math
import statistics
import sys
import threading
import time
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardcheck.data.progress import RanDry, Request, WindingDown
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import current_user_line, runs_users_code
from shardcheck.programs.script.running import RunningScript
from shardcheck.record.stopping import MOST_SKIPPED_STEPS, StopPolicy

# Loaders go on for about this long, so that a short epoch ends as it really would.
_RUN_ON_SECONDS = 1.5
# An evaluation gets as long, and its batches take about a third of the time of a step.
_BATCHES_IN_A_STEP = 3
_MOST_MODELS = 3


class WindDown(StopPolicy):
    """Winds the script down after `steps` steps of each model."""

    def __init__(self, script: RunningScript) -> None:
        self._recorder, self._steps = script.recorder, script.steps
        self._models = 0
        self._trained: WeakSet[nn.Module] = WeakSet()
        self._passes = self._passes_in_a_step = 0
        # For each iterator, how many steps had been taken when it gave its first batch.
        self._first_batch_after: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.start_next_model()
        patch(_BaseDataLoaderIter, "__next__", self._next_batch)

    def start_next_model(self) -> None:
        self.is_winding_down = False
        self._models += 1
        self._taken = 0
        self._step_ends: list[float] = []
        self._spare_steps: int | None = None
        self._spare_batches = 0
        """What is left for evaluations."""

    def is_due(self, taken: int, skipped: int) -> bool:
        return skipped > MOST_SKIPPED_STEPS and not self.is_winding_down

    def request(self) -> Request:
        return "stop" if self.is_winding_down else "go on"

    def is_next_model(self, module: nn.Module) -> bool:
        if not self.is_winding_down or self._models == _MOST_MODELS:
            return False
        trainable = _trainable_parts(module)
        return bool(trainable) and self._trained.isdisjoint(trainable)

    def before_backward(self, called: Collection[nn.Module]) -> None:
        self._passes += 1
        # A model that starts late among the compared steps gets steps of its own afterwards.
        if self._taken <= self._steps // 2:
            for module in called:
                self._trained.update(_trainable_parts(module))

    def after_update(self, taken: int, skipped: int) -> None:
        self._taken = taken
        if taken >= self._steps and not self.is_winding_down:
            self.is_winding_down = True
            self._recorder.rank.emit(WindingDown(taken + skipped))

    def after_step(self, taken: int, skipped: int) -> None:
        self.after_update(taken, skipped)
        self._passes_in_a_step, self._passes = self._passes, 0
        if self._spare_steps is None:
            self._step_ends.append(time.monotonic())
        if self._spare_steps is None and self.is_winding_down:
            durations = [end - start for start, end in itertools.pairwise(self._step_ends)]
            proposal = int(_RUN_ON_SECONDS / statistics.median(durations or [math.inf]))
            self._spare_steps = self._recorder.agree(f"spare steps {self._models}", proposal)
            self._spare_batches = _BATCHES_IN_A_STEP * self._spare_steps

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        rank = self._recorder.rank
        is_loop = rank.is_this_process and threading.current_thread() is rank.thread
        if is_loop and self._has_given_enough(iterator) and _expects_the_end():
            rank.emit(RanDry(current_user_line(), _length(iterator)))
            raise StopIteration
        return original(iterator)

    def _has_given_enough(self, iterator: Any) -> bool:
        if not iterator._num_yielded:
            self._first_batch_after[iterator] = self._taken
        # An epoch keeps one step's batches: an empty one could divide by zero, or loop for ever.
        if self._spare_steps is None or iterator._num_yielded <= self._passes_in_a_step:
            return False
        if self._taken != self._first_batch_after.get(iterator):  # It feeds the training.
            return self._taken >= self._steps + self._spare_steps
        self._spare_batches -= 1
        return self._spare_batches < 0


def _length(iterator: Any) -> int | None:
    try:
        return len(iterator)
    except TypeError:  # That of an iterable dataset has none.
        return None


def _trainable_parts(model: nn.Module) -> list[nn.Module]:
    """Its modules with a trainable parameter."""
    parts = (part for part in model.modules() if part._parameters)
    return [
        part for part in parts if any(each.requires_grad for each in part.parameters(recurse=False))
    ]


def _expects_the_end() -> bool:
    """False if the user's code calls `next` for this batch, and would crash without one."""
    frame = caller(sys._getframe(1))
    while frame.f_back and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"
    ):
        frame = frame.f_back
    if not runs_users_code(frame) or "StopIteration" in frame.f_code.co_names:
        return True
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
