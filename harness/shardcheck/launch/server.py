"""The warm server: imports the heavy libraries once, then forks a clean process for each job.

It never runs user code, and it cleans up after every job, however the job or its caller ends.
multiprocessing's forkserver would freeze the environment and re-run the caller's script.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from shardcheck.launch.forking import driver_may_be_initialised, start_spare
from shardcheck.launch.import_variables import note_reads_on_import
from shardcheck.launch.isolation import answer
from shardcheck.launch.processes import adopt_orphans, end_descendants, end_job, exit_now
from shardcheck.launch.protocol import Request, TouchedDriver, current_job
from shardcheck.launch.scratch import scratch_folder
from shardcheck.patching import Function, patch
from shardcheck.patching.aliases import index_aliases
from shardcheck.patching.user_code import is_users
from shardcheck.patching.versions import require_supported_torch

_asked_to_stop = threading.Event()


def serve(descriptor: int) -> NoReturn:
    control_socket = socket.socket(fileno=descriptor)
    control = Connection(os.dup(descriptor))
    caller = os.getppid()
    adopt_orphans()
    note_reads_on_import()
    # A runner that cancels a job signals every process. The server cleans up before it goes.
    signal.signal(signal.SIGTERM, lambda *_: _asked_to_stop.set())
    with contextlib.suppress(EOFError, OSError):
        while _await_message([control], caller):
            modules = control.recv()
            _, channels, _, _ = socket.recv_fds(control_socket, 1, 1)
            if touched := _warm(modules):
                control.send(touched)  # See [Note: Forks and the CUDA driver].
                break
            _run_job(control, control_socket, channels[0], caller)
    exit_now()


def _await_message(connections: list[Connection | int], caller: int) -> bool:
    # A fork of the caller may keep our socket open after the caller has died.
    while not wait(connections, timeout=0.5):
        if os.getppid() != caller or _asked_to_stop.is_set():
            return False
    return True


def _warm(modules: Iterable[str]) -> TouchedDriver | None:
    # The garbage collector is paused for speed. Freezing then keeps it from touching, and so
    # copying, the server's pages in every fork.
    gc.disable()
    for name in modules:
        if name not in sys.modules:
            # A job that needs a broken module meets the error itself, and reports it.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
            if driver_may_be_initialised():
                return TouchedDriver(name)
    index_aliases()
    gc.freeze()
    gc.enable()
    return None


def _run_job(control: Connection, control_socket: socket.socket, channel: int, caller: int) -> None:
    with scratch_folder() as scratch:
        pid = os.fork()
        if pid == 0:
            os.setsid()
            control.close()
            control_socket.close()
            _answer(Connection(channel), scratch)
        os.close(channel)
        try:
            control.send((pid, scratch))
            # The caller writes again once it has its answer, or has given up on one.
            if _await_message([control], caller):
                control.recv()
        finally:
            status = end_job(pid)
            end_descendants()
    control.send(status)


def _answer(channel: Connection, scratch: Path) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        current_job.scratch = scratch
        answer(lambda: _execute(channel.recv()), channel)
    finally:
        exit_now()


def _execute(request: Request) -> object:
    os.environ.clear()
    os.environ.update(request.environment)
    current_job.replaced_variables = request.replaced_variables
    current_job.remembered = request.remembered
    os.chdir(request.directory)
    sys.path[:] = request.path
    importlib.invalidate_caches()
    require_supported_torch()
    patch(SourceFileLoader, "set_data", _cache_only_libraries)
    start_spare()
    return pickle.loads(request.job).get().run()


def _cache_only_libraries(
    write: Function, loader: SourceFileLoader, /, *args: Any, **kwargs: Any
) -> None:
    """Python dates bytecode to the second, so caching the user's could hide a quick edit."""
    if not is_users(loader.path):
        write(loader, *args, **kwargs)
