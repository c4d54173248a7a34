"""Ends processes, and leaves none behind."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from typing import NoReturn

import psutil

_PATIENCE = 1.0
_SET_CHILD_SUBREAPER = 36
# This helper of torch's unlinks shared memory two seconds after its last client has gone.
_SHARED_MEMORY_MANAGER = "torch_shm_manag"  # Linux cuts a name at 15 characters.
_MANAGERS_PATIENCE = 5.0


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The program may have replaced the stream.
            stream.flush()


def exit_now() -> NoReturn:
    """Leave a fork without running the exit handlers of the process that it was forked from."""
    flush_output()
    os._exit(0)


def adopt_orphans() -> None:
    """On Linux, a descendant whose parent exits, as a daemon's does, becomes our own child."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(*map(ctypes.c_long, (_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))


def end_descendants() -> None:
    """Returns once this process has no children."""
    deadline = time.monotonic() + _MANAGERS_PATIENCE
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill(psutil.Process().children(recursive=True), time.monotonic() < deadline)
                time.sleep(0.002)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_job(pid: int) -> int:
    """End a child and all that it started. Returns its exit code, negative for a signal."""
    # SIGTERM comes first, so that the job reaps its own ranks. A container's init may never do it.
    os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _PATIENCE
    while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.002)
    kill_group(pid)
    return os.waitstatus_to_exitcode((ended if ended[0] else os.waitpid(pid, 0))[1])


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, even those that have left its group."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        _kill([root, *root.children(recursive=True)], spare_manager=True)


def _kill(processes: list[psutil.Process], spare_manager: bool) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if not (spare_manager and process.name().startswith(_SHARED_MEMORY_MANAGER)):
                process.kill()
