"""Ends the epochs of a script's `DataLoader`s early. See [Note: Winding down]."""

import dis
import inspect
import threading
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardcheck.data.progress import RanDry
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import OUR_FOLDER, current_user_line, runs_users_code, stack
from shardcheck.record.loading.loop import trains_on_every_batch
from shardcheck.record.loops import length_of
from shardcheck.record.recorder import Recorder

# These count from the last compared step, and lie within the watchdog's budget.
_TRAIN_UNTIL = 3.5
"""Less the time of `_STEPS_FOR_THE_REST`. A fast job may get to a save that is due in 100 steps."""
_STEPS_FOR_THE_REST = 15
_EVALUATE_UNTIL = 5.0
_EMPTY_EPOCHS_FROM = 4.0
_SECONDS_FOR_EVALUATION = 2.0
_SHORT_EPOCHS = 3
"""At least this many epochs keep a step. A script may divide by the number of their batches."""


@dataclass
class _Pass:
    """One iteration over a loader."""

    name: tuple[int, int]
    """The steps before it, and the passes since the last of them. All ranks count alike."""
    started_at: float


class DryLoaders:
    """Patches `DataLoader`, whose iterators give all their batches until `start` is called."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._passes: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()
        self._dataset: object = None
        """That of the training epoch which was last cut."""
        self._steps = self._passes_since_a_step = 0
        self._batches_in_a_step = 1
        self.stop()
        patch(_BaseDataLoaderIter, "__next__", self._next_batch)

    def start(self) -> None:
        self._started_at: float | None = time.monotonic()
        self._compared_steps = self._steps

    def stop(self) -> None:
        self._started_at, self._cut_epochs, self._has_cut_an_evaluation = None, 0, False

    def after_update(self, backward_passes: int) -> None:
        self._steps, self._passes_since_a_step = self._steps + 1, 0
        self._batches_in_a_step = backward_passes

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        rank = self._recorder.rank
        if not (rank.is_this_process and threading.current_thread() is rank.thread):
            return original(iterator)
        if not iterator._num_yielded or iterator not in self._passes:
            self._passes_since_a_step += 1
            name = self._steps, self._passes_since_a_step
            self._passes[iterator] = _Pass(name, time.monotonic())
        current = self._passes[iterator]
        if self._started_at is None or not _expects_the_end():
            return original(iterator)
        is_training = self._steps > current.name[0]
        is_due = self._is_due(iterator, is_training, time.monotonic() - self._started_at)
        question = f"end pass {current.name} at {iterator._num_yielded}"
        if is_due is None or not self._recorder.agree(question, int(is_due)):
            return original(iterator)
        is_training |= not iterator._num_yielded
        if is_training:
            self._cut_epochs, self._dataset = self._cut_epochs + 1, iterator._dataset
        self._has_cut_an_evaluation |= not is_training
        consumer = _frames_to_the_consumer()[-1]
        is_whole = runs_users_code(consumer)
        is_whole = is_whole and trains_on_every_batch(consumer.f_code, consumer.f_lineno)
        rank.emit(RanDry(current_user_line(), length_of(iterator), is_training, is_whole))
        raise StopIteration

    def _is_due(self, iterator: Any, is_training: bool, elapsed: float) -> bool | None:
        """This rank's view, by its own clock. None where all ranks know that it is not."""
        if not iterator._num_yielded:
            is_training_data = iterator._dataset is self._dataset
            if is_training_data and self._cut_epochs >= _SHORT_EPOCHS and not _is_cycled():
                return elapsed > _EMPTY_EPOCHS_FROM
            return None
        # One batch more than a step takes, since accelerate reads one ahead.
        if iterator._num_yielded <= self._batches_in_a_step:
            return None
        if is_training:
            steps = self._steps - self._compared_steps
            for_the_rest = _STEPS_FOR_THE_REST * elapsed / steps if steps else 0.0
            return self._cut_epochs > 0 or elapsed + for_the_rest > _TRAIN_UNTIL
        is_long = time.monotonic() - self._passes[iterator].started_at > _SECONDS_FOR_EVALUATION
        return self._has_cut_an_evaluation or is_long or elapsed > _EVALUATE_UNTIL


def _passes_batches_on(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def _frames_to_the_consumer() -> list[FrameType]:
    """The generators and iterators that hand the batch on, and last the code that takes it."""
    frames = [frame for frame in stack() if not frame.f_code.co_filename.startswith(OUR_FOLDER)]
    last = next(index for index, frame in enumerate(frames) if not _passes_batches_on(frame))
    return frames[: last + 1]


def _is_cycled() -> bool:
    """Whether code on the way may start the loader again, and would spin on empty epochs."""
    *between, consumer = _frames_to_the_consumer()
    return any(map(runs_users_code, between)) or not _is_a_for_loop(consumer)


def _is_a_for_loop(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def _expects_the_end() -> bool:
    """False if the user's code calls `next` for this batch, and would crash without one."""
    *between, consumer = _frames_to_the_consumer()
    names = consumer.f_code.co_names
    if not runs_users_code(consumer) or _is_a_for_loop(consumer) or "next" not in names:
        return True
    # An iterator of the user's that catches the end starts the next epoch by itself.
    own = [consumer, *filter(runs_users_code, between)]
    return any("StopIteration" in frame.f_code.co_names for frame in own)
