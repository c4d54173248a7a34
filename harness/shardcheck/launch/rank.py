"""One rank: takes its device, joins the process group, runs its task, and reports how it ended."""

import contextlib
import faulthandler
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist

from shardcheck.data.events import Ending, Heartbeat
from shardcheck.errors import BadInput, reason_of
from shardcheck.launch import groups, on_gpu
from shardcheck.launch.device import assign_device, device
from shardcheck.launch.link import Link
from shardcheck.launch.pickling import Deferred
from shardcheck.launch.placement import Placement, as_under_torchrun
from shardcheck.launch.processes import flush_output
from shardcheck.launch.protocol import current_job, imported_libraries
from shardcheck.launch.scratch import keep_shared_memory_apart
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.patching.user_code import users_modules
from shardcheck.patching.versions import moved_api

BEAT = 0.2
"""Seconds between two heartbeats."""
_SEED = 7919


@dataclass(frozen=True)
class Imported:
    """The library modules that a rank had to import for itself."""

    modules: list[str]


@dataclass(frozen=True)
class Sources:
    """The files of the user's modules that a rank has imported."""

    files: list[str]


@dataclass(frozen=True)
class Remembered:
    """An entry for `current_job.remembered`."""

    key: str
    value: bytes


@dataclass
class Rank:
    index: int
    run: int
    """Which of the runs that are side by side."""
    placement: Placement
    scratch: Path
    """A folder that the ranks of this run share."""
    link: Link | None
    _events: Connection
    thread: threading.Thread = field(default_factory=threading.current_thread)
    """The thread that runs the training loop."""
    is_in_own_code: bool = False
    own_seconds: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _pid: int = field(default_factory=os.getpid)

    @property
    def world_size(self) -> int:
        return self.placement.world_size

    @property
    def is_this_process(self) -> bool:
        """False in a fork that the program made, such as a data loader's worker."""
        return os.getpid() == self._pid

    def emit(self, event: object) -> None:
        if self.is_this_process:
            with self._lock:
                self._events.send(event)

    def fault_of_the_machine(self, error: BaseException) -> Ending | BadInput | None:
        """How to end, if neither the program nor shardcheck is to blame for `error`."""
        if self.placement.gpus and isinstance(error, torch.OutOfMemoryError):
            # Our second run shares the GPU, so the user's real job may well fit.
            return Ending("no-cuda", "the GPU runs out of memory with both runs on it")
        return moved_api(error)

    @contextlib.contextmanager
    def own_code(self) -> Iterator[None]:
        """An exception in here ends the rank: the program must not catch it, nor get the blame."""
        was_inside, self.is_in_own_code = self.is_in_own_code, True
        entered_at = time.perf_counter()
        try:
            yield
        except Exception as error:
            bug = Ending("bug", repr(error), traceback.format_exc())
            self.end(self.fault_of_the_machine(error) or bug)
        finally:
            self.is_in_own_code = was_inside
            if not was_inside:
                self.own_seconds += time.perf_counter() - entered_at

    def crash(self, error: BaseException) -> NoReturn:
        """Ends the rank for an exception that the program has not caught."""
        if isinstance(error, BadInput):
            self.end(error)
        text, location = describe_exception(error)
        raised = Ending("raised", f"{type(error).__name__}: {error}", text, location)
        self.end(self.fault_of_the_machine(error) or raised)

    def end(self, ending: Ending | BadInput) -> NoReturn:
        """Report, then stay alive: the other ranks would take a closed socket for a crash."""
        if not self.is_this_process:
            os._exit(1)
        if self.link:
            self.link.close()
        if ending == Ending("finished"):
            groups.announce_finished(self.index)
        flush_output()
        self.emit(Imported(imported_libraries(_inherited)))
        self.emit(Sources(users_modules(_inherited)))
        self.emit(ending)
        while True:
            signal.pause()


RankTask = Callable[[Rank], None]
_inherited: set[str] = set()


def stack_file(scratch: Path, index: int) -> Path:
    return scratch / f"stack-{index}"


def run_rank(
    index: int,
    run: int,
    placement: Placement,
    scratch: Path,
    deferred: Deferred[RankTask],
    events: int,
    output: int,
    link_end: int | None = None,
) -> NoReturn:
    """The last three are file descriptors."""
    link = None if link_end is None else Link(socket.socket(fileno=link_end))
    rank = Rank(index, run, placement, scratch, link, Connection(events))
    _inherited.update(sys.modules)
    try:
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        threading.Thread(target=_beat, args=(rank, os.getppid()), daemon=True).start()
        stacks = os.open(stack_file(rank.scratch, rank.index), os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        keep_shared_memory_apart(current_job.scratch, scratch)
        _take_device(rank)
        task = _load(rank, deferred)
        _join(rank)
    except BadInput as error:
        rank.end(error)
    except Exception as error:
        fix = "check the network interface and the space in TMPDIR."
        cause = f"Rank {index} could not start: {reason_of(error)}"
        rank.end(moved_api(error) or BadInput(cause, fix))
    try:
        task(rank)
        if placement.gpus:
            # NCCL's calls return at once, so a last one that is never matched would go unseen.
            torch.cuda.synchronize()
    except BaseException as error:
        rank.crash(error)
    rank.end(Ending("finished"))


def _take_device(rank: Rank) -> None:
    placement = rank.placement
    if not placement.gpus:
        return
    index = placement.gpu_index(rank.index)
    if failure := on_gpu.open_gpu(placement, index):
        rank.end(failure)
    assign_device(f"cuda:{index}")
    on_gpu.use_math_attention()
    if placement.backend == "gloo":
        on_gpu.gather_tensors_one_by_one("CUDA")


def _load(rank: Rank, deferred: Deferred[RankTask]) -> RankTask:
    """Unpickling may run the user's file again, so all ranks hide `RANK` and use one seed."""
    if rank.placement.cluster is None:
        # With these set, a top-level `Accelerator()` would wait for a group of its own.
        for name in as_under_torchrun(rank.index, rank.world_size):
            del os.environ[name]
    seed_everything(_SEED)
    task = deferred.get()
    os.environ.update(rank.placement.environment(rank.index))
    if rank.placement.gpus:
        torch.cuda.set_device(device())  # The user's file may have called `set_device`.
    return task


def _join(rank: Rank) -> None:
    placement = rank.placement
    store: dist.Store
    if placement.cluster:
        store = placement.cluster.rendezvous(rank.run)
    else:
        store = dist.FileStore(str(rank.scratch / "store"), rank.world_size)
    backend = placement.backend
    if backend == "nccl" and not placement.nccl_alone:
        backend = groups.NCCL_AND_GLOO
    _make_repeatable()
    # Forks share their random state, which would hide replicas that are never synchronised.
    seed_everything(_SEED + rank.index)
    groups.join_default_group(backend, store, rank.index, rank.world_size)
    if placement.gpus:
        on_gpu.try_collective(placement.backend, rank.end)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _beat(rank: Rank, parent: int) -> NoReturn:
    """Tell the watchdog when the training thread stands still, and never outlive the watchdog."""
    last, beats, modules = None, 0, len(sys.modules)
    try:
        while os.getppid() == parent:
            time.sleep(BEAT)
            frames = sys._current_frames()
            frame = frames.get(rank.thread.ident or 0) or frames[threading.main_thread().ident or 0]
            position = id(frame.f_code), frame.f_lasti
            del frame, frames  # They would keep the threads' tensors alive.
            beats = beats + 1 if position == last else 0
            last = position
            # A rank that hangs is killed, and cannot say at its end what it has imported.
            if modules != (modules := len(sys.modules)):
                rank.emit(Sources(users_modules(_inherited)))
            rank.emit(Heartbeat(beats, rank.link.activity if rank.link else None))
    finally:
        os._exit(1)


def _make_repeatable() -> None:
    torch.set_num_threads(1)
    # This also fills `torch.empty` with NaN, which exposes tensors that are never initialised.
    # The public setter would import the whole compiler first.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    # Importing torch's own test classes makes the public setter raise.
    torch._C._set_cudnn_benchmark(False)
    # Compiled kernels differ with the graph around them, and hide modules from the recorder.
    # `--compile` undoes this in the FSDP run.
    torch.compiler.set_stance("force_eager")
    torch._C._set_graph_executor_optimize(False)  # So do TorchScript's, from its third call on.
