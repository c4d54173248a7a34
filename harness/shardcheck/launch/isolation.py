"""Runs a function in a fork that is thrown away, with whatever it has patched.

The warm server runs a job in the same way, through `answer` and `await_answer`.
"""

import contextlib
import functools
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

from shardcheck.errors import BadInput, InternalError
from shardcheck.launch.forking import fork
from shardcheck.launch.pickling import Deferred
from shardcheck.launch.processes import kill_tree
from shardcheck.launch.protocol import Answer, announce, current_job, imported_libraries
from shardcheck.patching.versions import moved_api

T = TypeVar("T")


class ForkFailed(Exception):
    """The fork died or ran out of time."""


def in_fork(function: Callable[[], T], timeout: float, *, on_gpu: bool = False) -> T:
    """The fork sees the machine's GPUs only with `on_gpu`."""
    ours, theirs = Pipe()
    child = functools.partial(_answer_deferred, Deferred(function))
    environment = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    pid = fork(child, [theirs.fileno()], environment=environment, on_gpu=on_gpu)
    theirs.close()
    try:
        reply = await_answer(ours, announce, timeout)
    finally:
        ours.close()
        kill_tree(pid)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if reply is None:
        raise ForkFailed(f"its process ended with status {status}")
    current_job.imported.update(dict.fromkeys(reply.imported))
    return cast(T, reply.result())


def await_answer(
    channel: Connection, on_progress: Callable[[str], None], timeout: float = math.inf
) -> Answer | None:
    """None if the fork dies first."""
    deadline = time.monotonic() + timeout
    with contextlib.suppress(EOFError, ConnectionError):
        while time.monotonic() < deadline:
            if channel.poll(min(deadline - time.monotonic(), 60)):
                message: Answer | str = channel.recv()
                if isinstance(message, Answer):
                    return message
                on_progress(message)
        raise ForkFailed(f"it had not finished at the timeout of {timeout:g} s")
    return None


def _answer_deferred(function: Deferred[Callable[[], Any]], descriptor: int) -> None:
    answer(lambda: function.get()(), Connection(descriptor))


def answer(function: Callable[[], object], channel: Connection) -> None:
    """Calls `function` in this fork, and sends its progress and its result to the parent."""
    current_job.tell = channel.send
    inherited = set(sys.modules)
    value: object = None
    error: Exception | None = None
    try:
        value = function()
    except (BadInput, InternalError) as raised:
        error = raised
    except Exception as raised:
        error = moved_api(raised) or InternalError(traceback.format_exc())
    imported = imported_libraries(inherited)
    channel.send(Answer(value, error, (*imported, *current_job.imported), current_job.remembered))
