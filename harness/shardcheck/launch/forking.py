"""The only way in which a job makes a child process.

[Note: Forks and the CUDA driver]
A fork of a process that has called `cuInit` cannot use CUDA, and almost any library call can
reach `cuInit`. So no such process ever forks:

- The warm server asks the driver after each import. If the import has initialised it, the server
  is thrown away, and the next one leaves that module out.
- A job runs user and library code. Before any of it, the job forks a spare: an idle copy of
  itself. Children that use a GPU always come from the spare. The others do too, unless the driver
  says that the job has not initialised it.

A child of the spare gets its function by pickle. The job adopts it, and so waits for it and kills
it like a child of its own.
"""

import ctypes
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NoReturn

from shardcheck.launch.pickling import dumps
from shardcheck.launch.processes import adopt_orphans

Child = Callable[..., object]
"""It is called with its file descriptors."""

# What the driver answers before `cuInit`, and what the toolkit's stub of it always answers.
_NOT_INITIALIZED, _STUB_LIBRARY = 3, 34
_MOST_DESCRIPTORS = 8
_spare: socket.socket | None = None


def start_spare() -> None:
    global _spare
    if sys.platform != "linux":  # There is no CUDA elsewhere.
        return
    adopt_orphans()
    _spare, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            _spare.close()
            _serve_as_spare(theirs)
        finally:
            os._exit(0)
    theirs.close()


def fork(
    child: Child,
    descriptors: Sequence[int],
    *,
    environment: Mapping[str, str],
    on_gpu: bool,
    close: Sequence[int] = (),
) -> int:
    """Returns the child's pid. It gets `environment` on top of ours, and does not keep `close`."""
    if on_gpu or driver_may_be_initialised():
        return _fork_from_spare(child, descriptors, {**os.environ, **environment})
    if pid := os.fork():
        return pid
    try:
        for descriptor in close:
            os.close(descriptor)
        os.environ.update(environment)
        _run(child, descriptors)
    finally:
        os._exit(1)


def _fork_from_spare(child: Child, descriptors: Sequence[int], environment: dict[str, str]) -> int:
    assert _spare is not None
    order = dumps(child), environment, sys.path
    socket.send_fds(_spare, [b"f"], descriptors)
    with Connection(os.dup(_spare.fileno())) as channel:
        channel.send(order)
        pid, _ = channel.recv(), channel.recv()
    return int(pid)


def _serve_as_spare(job: socket.socket) -> None:
    channel = Connection(os.dup(job.fileno()))
    while descriptors := socket.recv_fds(job, 1, _MOST_DESCRIPTORS)[1]:
        child, environment, path = channel.recv()
        # A process in between exits at once, which hands the child over to the job.
        if (between := os.fork()) == 0:
            between = os.getpid()
            if pid := os.fork():
                channel.send(pid)
                os._exit(0)
            channel.close()
            job.close()
            while os.getppid() == between:
                time.sleep(0.001)
            os.environ.clear()
            os.environ.update(environment)
            sys.path[:] = path
            _run(pickle.loads(child), descriptors)
        os.waitpid(between, 0)
        channel.send(None)  # Only now is the child the job's to wait for.
        for descriptor in descriptors:
            os.close(descriptor)


def _run(child: Child, descriptors: Sequence[int]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    child(*descriptors)
    os._exit(0)


def driver_may_be_initialised() -> bool:
    """False only if no driver is loaded, or the driver itself says that `cuInit` is yet to come.

    `torch.cuda.is_initialized()` cannot tell: many calls reach `cuInit` and leave it False.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    if not hasattr(driver, "cuDeviceGetCount"):
        return True
    status = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status not in (_NOT_INITIALIZED, _STUB_LIBRARY)
