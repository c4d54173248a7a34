"""Sees what a script saves, and reads each file back before the script can change it again."""

import io
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from shardcheck.data.checkpoints import Format, Progress, Written
from shardcheck.data.progress import Saving
from shardcheck.patching.user_code import user_lines
from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.read_back import read_back
from shardcheck.record.probes.training_state import TrainingStateProbe
from shardcheck.record.recorder import Recorder


class SaveWatcher:
    """The integrations pass each call of a library's save function through `save`."""

    def __init__(self, recorder: Recorder, overlay: Overlay) -> None:
        self._rank, self._overlay = recorder.rank, overlay
        self._state = recorder.probe(TrainingStateProbe)
        self._thread = threading.local()
        self.files_with_tensors = 0

    def save(self, write: Callable[[], Any], path: Any, kind: Format, reads: bool = True) -> Any:
        """Calls `write`. Of the ranks that write a distributed checkpoint, only one `reads`."""
        state = self._state
        is_nested = getattr(self._thread, "is_saving", False)
        if state is None or state.progress == Progress(0, 0) or is_nested:
            return write()
        if not (self._rank.is_this_process and isinstance(path, str | os.PathLike | io.BytesIO)):
            return write()
        buffer = path if isinstance(path, io.BytesIO) else None
        name = f"rank {self._rank.index}'s buffer"
        if not isinstance(path, io.BytesIO):
            name = os.path.realpath(path)
        fact = Written(state.progress, state.may_precede_update, name, kind, user_lines())
        self._thread.is_saving = True
        self._rank.emit(Saving(is_over=False))
        try:
            # Several ranks may write one file. A distributed checkpoint needs them all at once.
            with nullcontext() if kind == "distributed" else self._overlay.exclusive():
                try:
                    result = write()
                except BaseException as error:
                    self._rank.emit(replace(fact, write_error=_first_line(error)))
                    raise
                if reads:
                    self._rank.emit(self._read(fact, state, buffer))
            return result
        finally:
            self._thread.is_saving = False
            self._rank.emit(Saving(is_over=True))

    def _read(self, fact: Written, state: TrainingStateProbe, buffer: io.BytesIO | None) -> Written:
        state.is_reading_back = True
        try:
            found = read_back(io.BytesIO(buffer.getvalue()) if buffer else fact.path, fact.format)
        except Exception as error:  # Unpickling runs the user's code, and may raise anything.
            return replace(fact, read_error=_first_line(error))
        finally:
            state.is_reading_back = False
        self.files_with_tensors += bool(found)
        keys = state.optimizer_keys
        moments = {key for key in found if key.replace("/", ".").rpartition(".")[2] in keys}
        return replace(
            fact,
            tensors={key: each for key, each in found.items() if key not in moments},
            optimizer=frozenset(found[key].digest for key in moments),
        )


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]
