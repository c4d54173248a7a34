"""Runs ranks to their end, and tells a hang from a rank that is merely slow.

A collective cannot complete until every member has entered it, and each rank announces its
collectives beforehand. So a run is deadlocked exactly when every rank that has not finished
stands still behind a collective which some member has not entered, or waits for a send or a recv
whose other half has not been started.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from shardcheck.data.events import (
    Awaited,
    Collective,
    Ending,
    Heartbeat,
    RankLog,
    Transfer,
    disagreement_at,
    other_size,
    unanswered,
)
from shardcheck.errors import BadInput
from shardcheck.launch.budget import Budget
from shardcheck.launch.forks import Forks
from shardcheck.launch.placement import Placement, UnusableGpus
from shardcheck.launch.protocol import current_job
from shardcheck.launch.rank import BEAT, Imported, RankTask, Remembered, Sources
from shardcheck.launch.remote import RemoteForks, serve_rank_zero
from shardcheck.launch.torchrun import is_rank_zero

_DEADLOCK_BEATS = 8
# After a crash, the other ranks get this many seconds to report their own errors.
_GRACE = 2.0
# A rank that waits for its GPU inside a call that holds the GIL cannot send its beats.
_SILENT_SECONDS = 5.0
_GPU_FAILURES = ("bad-gpu", "no-cuda")
_OUTPUT_KEPT = 1 << 18


class _Run:
    """What the watchdog knows of the ranks of one run."""

    def __init__(self, world_size: int) -> None:
        self.logs = [RankLog() for _ in range(world_size)]
        self.is_over = False
        self.has_conflict = False
        self._heartbeats: dict[int, Heartbeat] = {}
        self._heard_at = [time.monotonic()] * world_size
        self._crashed_at: float | None = None
        self._interned: dict[Collective, Collective] = {}

    def note(self, rank: int, event: object) -> None:
        log = self.logs[rank]
        if isinstance(event, bytes):
            log.output = (log.output + event)[-_OUTPUT_KEPT:]
            return
        self._heartbeats.pop(rank, None)
        self._heard_at[rank] = time.monotonic()
        match event:
            case Heartbeat():
                self._heartbeats[rank] = event
            case Collective():
                calls = log.collectives.setdefault((event.group, event.members), [])
                calls.append(self._interned.setdefault(event, event))
                found = disagreement_at(self.logs, event, len(calls) - 1)
                self.has_conflict |= found is not None and found.is_conflict
            case Transfer():
                log.add_transfer(event)
                index = len(log.transfers[event.channel]) - 1
                self.has_conflict |= other_size(self.logs, rank, event, index) is not None
            case Awaited():
                log.add_transfer(event)
            case Ending():
                # The first ending counts, but the loss of its node explains a rank's error.
                if log.ending is None or (event.kind == "lost" and not self.is_over):
                    log.ending = event
                if log.ending.kind != "finished":
                    self._crashed_at = self._crashed_at or time.monotonic()
            case Imported():
                current_job.imported.update(dict.fromkeys(event.modules))
            case Sources():
                current_job.sources.update(event.files)
            case Remembered():
                current_job.remembered[event.key] = event.value
            case BadInput():
                raise event
            case _:
                log.events.append(event)

    @property
    def running(self) -> list[int]:
        return [rank for rank, log in enumerate(self.logs) if log.ending is None]

    @property
    def may_hang(self) -> bool:
        """It looks deadlocked, though not yet for long enough to be sure."""
        return bool(self.running) and all(self.is_blocked(rank, beats=1) for rank in self.running)

    def conclusion(self) -> Ending | None:
        """How its remaining ranks end, once there is nothing more to wait for."""
        if self.has_conflict:
            return Ending("deadlock")
        if self._crashed_at is not None:
            settled = all(self.is_blocked(rank, beats=0) for rank in self.running)
            late = time.monotonic() > self._crashed_at + _GRACE
            return Ending("stopped") if settled or late else None
        if all(self.is_blocked(rank) for rank in self.running):
            return Ending("deadlock")
        return None

    def is_blocked(self, rank: int, beats: int = _DEADLOCK_BEATS) -> bool:
        """Whether the rank stands still behind a call that another rank has yet to join."""
        still = self._heartbeats.get(rank)
        is_silent = time.monotonic() > self._heard_at[rank] + _SILENT_SECONDS
        stands_still = is_silent or (still is not None and still.beats >= beats)
        if not stands_still or (still and still.on_link):
            return False
        return unanswered(self.logs, rank) is not None or any(
            disagreement_at(self.logs, calls[-1], len(calls) - 1)
            for calls in self.logs[rank].collectives.values()
        )

    def is_on_link(self, rank: int) -> bool:
        still = self._heartbeats.get(rank)
        return still is not None and still.beats >= _DEADLOCK_BEATS and still.on_link is not None


def run_ranks(
    tasks: Sequence[RankTask],
    placement: Placement,
    timeout: float,
    on_event: Callable[[int, int, object], None] = lambda *_: None,
) -> list[list[RankLog]]:
    """Run one task, or two side by side, on fresh ranks. Returns the logs of each task's ranks."""
    cluster = placement.cluster
    if cluster:
        cluster.launches += 1
        scratch = cluster.scratch / f"launch-{cluster.launches}"
    else:
        scratch = Path(tempfile.mkdtemp(dir=current_job.scratch))
    forks = RemoteForks(cluster, len(tasks)) if cluster and is_rank_zero() else Forks()
    logs = None
    try:
        forks.start(tasks, placement, scratch)
        if cluster and not is_rank_zero():
            results = serve_rank_zero(forks, cluster, len(tasks))
        else:
            runs = [_Run(placement.world_size) for _ in tasks]
            results = logs = _watch(forks, runs, timeout, on_event)
    finally:
        forks.finish(logs)
    if failures := _gpu_failures(results):
        # Under torchrun all workers must fall back alike, so every GPU counts as unusable.
        blames_all = cluster or any(ending.kind == "no-cuda" for _, ending in failures)
        ids = () if blames_all else [placement.gpus[placement.gpu_index(r)] for r, _ in failures]
        raise UnusableGpus(failures[0][1].error, ids)
    return results


def _gpu_failures(runs: Sequence[Sequence[RankLog]]) -> list[tuple[int, Ending]]:
    failures = []
    for logs in runs:
        for rank, log in enumerate(logs):
            if log.ending and log.ending.kind in _GPU_FAILURES:
                failures.append((rank, log.ending))
    return failures


def _watch(
    forks: Forks, runs: list[_Run], timeout: float, on_event: Callable[[int, int, object], None]
) -> list[list[RankLog]]:
    deadline, budget = time.monotonic() + timeout, Budget(sum(len(run.logs) for run in runs))
    while not all(run.is_over for run in runs):
        for index, rank, event in forks.poll(BEAT):
            runs[index].note(rank, event)
            on_event(index, rank, event)
            budget.note(index, rank, event)
        if time.monotonic() > deadline or (budget.is_spent and not runs[0].may_hang):
            _time_out(runs, forks)
        _conclude(runs, forks)
    return [run.logs for run in runs]


def _conclude(runs: list[_Run], forks: Forks) -> None:
    if _gpu_failures([run.logs for run in runs]):
        for index in range(len(runs)):
            _end(runs, index, forks, Ending("stopped"))
    for index, run in enumerate(runs):
        if not run.is_over and (ending := run.conclusion()):
            hung = ending.kind == "deadlock" and bool(run.running or run.has_conflict)
            _end(runs, index, forks, ending)
            if hung and index + 1 < len(runs):
                _end(runs, index + 1, forks, Ending("stopped"))
    if len(runs) == 2 and _wait_for_each_other(*runs):
        # Stopping the reference frees the FSDP ranks from the link, to reach their real hang.
        _end(runs, 1, forks, Ending("stopped"))


def _wait_for_each_other(first: _Run, second: _Run) -> bool:
    """Whether every rank of both runs waits, on a collective or on a link that carries nothing."""
    if first.is_over or second.is_over:
        return False
    transferring = any(first.is_on_link(rank) and second.is_on_link(rank) for rank in first.running)
    return not transferring and all(
        run.is_blocked(rank) or run.is_on_link(rank)
        for run in (first, second)
        for rank in run.running
    )


def _time_out(runs: list[_Run], forks: Forks) -> None:
    all_stacks = [forks.stacks(index) for index in range(len(runs))]
    for run, stacks in zip(runs, all_stacks, strict=True):
        # The ranks that hold the others up are the ones to show.
        for rank in run.running:
            if rank in stacks and not run.is_blocked(rank, beats=0) and not run.is_on_link(rank):
                run.logs[rank].ending = stacks[rank]
    if not any(log.ending and log.ending.kind == "timeout" for run in runs for log in run.logs):
        late = next(run for run in runs if not run.is_over)
        for rank in late.running:
            late.logs[rank].ending = Ending("timeout")
    for index in range(len(runs)):
        _end(runs, index, forks, Ending("stopped"))


def _end(runs: list[_Run], index: int, forks: Forks, ending: Ending) -> None:
    run = runs[index]
    for which, rank, event in forks.stop([index]):
        runs[which].note(rank, event)
    for rank in run.running:
        run.logs[rank].ending = ending
    run.is_over = True
