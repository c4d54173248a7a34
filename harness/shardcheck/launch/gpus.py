"""Finds and leases GPUs. A job never opens one; see [Note: Forks and the CUDA driver]."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from shardcheck.launch.forking import driver_may_be_initialised
from shardcheck.launch.isolation import ForkFailed, in_fork
from shardcheck.launch.protocol import announce

_COUNTING_TIMEOUT = 60.0


@dataclass(frozen=True)
class Gpus:
    ids: tuple[str, ...] = ()
    """As CUDA_VISIBLE_DEVICES gives them."""
    problem: str = ""
    """Why some or all of the machine's GPUs are missing from `ids`."""


def visible_gpus() -> Gpus:
    if not torch.backends.cuda.is_built():
        return Gpus()
    try:
        return in_fork(_count, _COUNTING_TIMEOUT, on_gpu=True)
    except ForkFailed as error:
        return Gpus(problem=f"the GPUs could not be counted: {error}")


def _count() -> Gpus:
    # torch counts through NVML, but initialises the driver where NVML cannot tell, as for MIG.
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [gpu.strip() for gpu in listed.split(",")] if listed else list(map(str, range(count)))
    problem = ""
    if listed and "MIG-" in listed and count < len(ids):
        problem = f"CUDA opens {count} of the {len(ids)} MIG instance(s) in CUDA_VISIBLE_DEVICES"
    elif listed != "" and not count and driver_may_be_initialised():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            problem = first_sentence(error)
    return Gpus(tuple(ids[:count]), problem)


def first_sentence(error: BaseException) -> str:
    """CUDA's errors go on with advice on debugging kernels. NCCL's end with their cause."""
    text = str(error).rpartition("Last error:")[2].strip() or str(error) or repr(error)
    return text.splitlines()[0].partition(". ")[0].rstrip(".")


@contextlib.contextmanager
def lease(gpus: Sequence[str], count: int) -> Iterator[tuple[str, ...]]:
    """Hold `count` of the GPUs. Holding all or none while waiting rules out a deadlock."""
    while True:
        with contextlib.ExitStack() as held:
            leased: list[str] = []
            for gpu in gpus:
                if len(leased) < count:
                    with contextlib.suppress(Timeout):
                        held.enter_context(_lock_of(gpu).acquire(blocking=False))
                        leased.append(gpu)
            if len(leased) == count:
                yield tuple(leased)
                return
        announce("waiting for a GPU")
        time.sleep(0.05 + os.urandom(1)[0] / 1000)


def _lock_of(gpu: str) -> FileLock:
    name = f"shardcheck-{os.getuid()}-gpu-{gpu.replace('/', '-')}.lock"
    return FileLock(Path(tempfile.gettempdir(), name), mode=0o600)
