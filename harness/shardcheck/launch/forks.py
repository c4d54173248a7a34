"""Forks the ranks of one or two runs, and listens to them."""

import contextlib
import functools
import os
import select
import signal
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from shardcheck.data.events import Ending, RankLog
from shardcheck.data.finding import Location
from shardcheck.launch import forking
from shardcheck.launch.pickling import Deferred
from shardcheck.launch.placement import Placement
from shardcheck.launch.processes import kill_tree
from shardcheck.launch.rank import RankTask, run_rank, stack_file
from shardcheck.launch.tracebacks import describe_dump

Event = tuple[int, int, object]
"""The run, the rank, and a record that the rank sent. Bytes are its printed output."""

_BURST = 64
"""The most events that are read from one rank before the next gets its turn."""


@dataclass
class _Fork:
    run: int
    rank: int
    pid: int
    events: Connection
    output: int
    stack: Path

    def __post_init__(self) -> None:
        # `Connection.poll` would build a selector for each of a rank's thousands of events.
        self.waiting = select.poll()
        self.waiting.register(self.events, select.POLLIN)


class Forks:
    """The ranks that this job has started, and that are still alive."""

    def __init__(self) -> None:
        self._alive: list[_Fork] = []

    def start(self, tasks: Sequence[RankTask], placement: Placement, scratch: Path) -> None:
        """Two tasks get a link from each rank of the first to the same rank of the second."""
        folders = [scratch / str(run) for run in range(len(tasks))]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        cluster = placement.cluster
        for rank in [cluster.worker.rank] if cluster else range(placement.world_size):
            ends = socket.socketpair()
            for run, task in enumerate(tasks):
                ours, theirs = Pipe()
                output, their_output = os.pipe()
                link = [ends[run].fileno()] if len(tasks) == 2 else []
                pid = forking.fork(
                    functools.partial(run_rank, rank, run, placement, folders[run], Deferred(task)),
                    [theirs.fileno(), their_output, *link],
                    environment=placement.environment(rank),
                    on_gpu=bool(placement.gpus),
                    close=[ends[1 - run].fileno()],
                )
                theirs.close()
                os.close(their_output)
                os.set_blocking(output, False)
                stack = stack_file(folders[run], rank)
                self._alive.append(_Fork(run, rank, pid, ours, output, stack))
            for end in ends:
                end.close()

    def poll(self, timeout: float) -> Iterator[Event]:
        ready = wait([end for fork in self._alive for end in (fork.events, fork.output)], timeout)
        for fork in list(self._alive):
            if fork.events in ready or fork.output in ready or not ready:
                for event in self._listen(fork, ready):
                    yield fork.run, fork.rank, event

    def stacks(self, run: int) -> dict[int, Ending]:
        """Where each rank of a run stands now."""
        forks = [fork for fork in self._alive if fork.run == run]
        for fork in forks:
            os.kill(fork.pid, signal.SIGUSR1)
        time.sleep(0.2)
        return {fork.rank: Ending("timeout", "", *_last_stack(fork)) for fork in forks}

    def stop(self, runs: Collection[int]) -> list[Event]:
        """Kills these runs, and returns what their ranks had still printed."""
        forks = [fork for fork in self._alive if fork.run in runs]
        for fork in forks:
            kill_tree(fork.pid)
        printed: list[Event] = [(fork.run, fork.rank, _printed(fork)) for fork in forks]
        for fork in forks:
            os.waitpid(fork.pid, 0)
            self._forget(fork)
        return printed

    def finish(self, logs: list[list[RankLog]] | None) -> None:
        """`logs` is what came of the runs, or None if they were given up."""
        Forks.stop(self, {fork.run for fork in self._alive})

    def _listen(self, fork: _Fork, ready: Sequence[object]) -> Iterator[object]:
        if fork.output in ready:
            yield _printed(fork)
        closed = False
        try:
            for _ in range(_BURST if fork.events in ready else 0):
                yield fork.events.recv()
                if not fork.waiting.poll(0):
                    return
        except (EOFError, OSError):
            closed = True
        # A dead rank's own forks can keep its socket open, so ask the system as well.
        if closed or fork.events not in ready:
            pid, status = os.waitpid(fork.pid, 0 if closed else os.WNOHANG)
            if pid:
                yield _printed(fork)
                self._forget(fork)
                yield Ending("died", "", *_last_stack(fork), os.waitstatus_to_exitcode(status))

    def _forget(self, fork: _Fork) -> None:
        self._alive.remove(fork)
        fork.events.close()
        os.close(fork.output)


def _printed(fork: _Fork) -> bytes:
    with contextlib.suppress(BlockingIOError):
        return os.read(fork.output, 1 << 20)
    return b""


def _last_stack(fork: _Fork) -> tuple[str, Location | None]:
    return describe_dump(fork.stack.read_text(errors="replace") if fork.stack.exists() else "")
