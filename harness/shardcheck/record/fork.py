"""Runs the user's code in a fork, so that whatever it advances or draws is thrown away."""

import contextlib
import fcntl
import gc
import os
import random
import signal
import stat
import time
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn, TypeVar

from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.record.collectives import watch_collectives

T = TypeVar("T")
_DESCRIPTORS = Path("/proc/self/fd")


def yielded_in_fork(produce: Callable[[], Iterable[T]], seconds: float) -> list[T]:
    """What `produce` yields before it ends, raises or runs out of time.

    Like a data loader's worker, the fork cannot use CUDA. A collective raises.
    """
    found: list[T] = []
    ours, theirs = Pipe(duplex=False)
    with ours, theirs, contextlib.suppress(EOFError, OSError):
        state = random.getstate()
        with warnings.catch_warnings(action="ignore"):  # Python warns if there are threads.
            pid = os.fork()
        if pid == 0:
            random.setstate(state)  # Python seeds it anew in a fork.
            _send_all(produce, theirs)
        try:
            theirs.close()
            deadline = time.monotonic() + seconds
            while ours.poll(max(0, deadline - time.monotonic())):
                found.append(ours.recv())
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return found


def _send_all(produce: Callable[[], Iterable[object]], pipe: Connection) -> NoReturn:
    try:
        gc.disable()  # A finaliser could delete what the parent still uses.
        _stop_sharing_files(keep=pipe.fileno())
        watch_collectives(_refuse)
        with _disable_current_modes():
            for each in produce():
                pipe.send(each)
        pipe.close()
    finally:
        os._exit(0)


def _refuse(call: object) -> NoReturn:
    raise RuntimeError("No other rank would answer a fork.")


def _stop_sharing_files(keep: int) -> None:
    """A fork shares its parent's sockets, pipes and file positions."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(each.name) for each in _DESCRIPTORS.iterdir()} - {keep, null}:
        replacement = null
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode != os.O_WRONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                replacement = os.open(_DESCRIPTORS / str(descriptor), os.O_RDONLY)
                os.lseek(replacement, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(replacement, descriptor)
        if replacement not in (null, descriptor):
            os.close(replacement)
