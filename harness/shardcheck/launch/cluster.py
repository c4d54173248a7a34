"""Meets the other workers of a torchrun job, and agrees with them on how it ends."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from shardcheck.errors import BadInput, reason_of
from shardcheck.launch.gpus import Gpus
from shardcheck.launch.mailbox import Mailbox
from shardcheck.launch.protocol import announce, current_job
from shardcheck.launch.torchrun import Worker, this_worker
from shardcheck.options import DEFAULT_TIMEOUT

SILENCE = 15.0
"""A worker that says nothing for this many seconds is lost."""
PAUSE = 0.05

_STORE_TIMEOUT = timedelta(seconds=60)
_EXIT_CODE_TIMEOUT = 5.0


@dataclass(frozen=True)
class Hello:
    """What each worker tells all the others at the start of a check."""

    worker: Worker
    gpus: Gpus
    scratch: str


@dataclass
class Cluster:
    """This worker's view of all of torchrun's workers."""

    worker: Worker
    store: dist.Store
    prefix: str
    members: list[Hello]
    launches: int = 0
    # The job's parents are the warm server, the command line and torchrun's agent.
    _agent: psutil.Process = field(default_factory=lambda: psutil.Process().parents()[:3][-1])

    def __getstate__(self) -> dict[str, object]:
        """A rank needs only `rendezvous`, and makes its own connection to the store."""
        return {**vars(self), "store": None, "_agent": None}

    @property
    def scratch(self) -> Path:
        """The workers of one node use the folder of its first."""
        return Path(self.members[self.worker.rank - self.worker.local_rank].scratch)

    @property
    def is_orphaned(self) -> bool:
        try:
            return not self._agent.is_running() or self._agent.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def mailbox(self, rank: int) -> Mailbox:
        return Mailbox(self.store, f"{self.prefix}/{self.launches}/from-{rank}")

    def rendezvous(self, run: int) -> dist.Store:
        """For a rank, which cannot share the connection of the job that forked it."""
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=DEFAULT_TIMEOUT))
        return dist.PrefixStore(f"{_namespace()}/{self.prefix}/{self.launches}/run-{run}", store)


def join(worker: Worker, gpus: Gpus, timeout: float) -> Cluster:
    announce("waiting for torchrun's other workers")
    ranks = range(worker.world_size)
    try:
        store = _connect()
        prefix = f"check-{store.add(f'checks/{worker.rank}', 1)}"
        boxes = [Mailbox(store, f"{prefix}/hello-{rank}") for rank in ranks]
        hello = Hello(worker, gpus, str(current_job.scratch))
        Mailbox(store, f"{prefix}/hello-{worker.rank}").send(hello)

        def absent() -> list[int]:
            return [rank for rank in ranks if not store.check([f"{prefix}/hello-{rank}/0"])]

        _wait_until(lambda: not absent() or store.check(["someone-left"]), timeout)
        if missing := absent():
            raise BadInput(
                f"Rank {missing[0]} of torchrun's {worker.world_size} did not join the check.",
                "see its own message; every node needs the same command and the same files.",
            )
        return Cluster(worker, store, prefix, [next(box.receive()) for box in boxes])
    except dist.DistError as error:
        raise BadInput(
            f"torchrun's store cannot be reached: {reason_of(error)[:300]}",
            "see whether the first node is still running.",
        ) from None


def agree_on_exit_code(own: int) -> int | None:
    """Rank 0's exit code, on every worker. None if rank 0 cannot be reached."""
    worker = this_worker()
    agreed = None
    assert worker is not None
    with contextlib.suppress(dist.DistError):
        store = _connect(timedelta(seconds=_EXIT_CODE_TIMEOUT))
        store.set("someone-left", "")
        if worker.rank == 0:
            store.set("exit-code", str(own))
        elif _wait_until(
            lambda: store.check(["exit-code"]) or store.check(["rank-0-lost"]), DEFAULT_TIMEOUT
        ):
            agreed = int(store.get("exit-code")) if store.check(["exit-code"]) else None
        # The first worker to fail makes its agent end the others, and perhaps the store.
        store.add("told", 1)
        _wait_until(lambda: store.add("told", 0) >= worker.world_size, SILENCE)
    return own if worker.rank == 0 else agreed


def _connect(timeout: timedelta = _STORE_TIMEOUT) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return dist.PrefixStore(_namespace(), store)


def _namespace() -> str:
    return f"shardcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(PAUSE)
    return met
