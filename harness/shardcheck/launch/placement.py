"""Chooses the backend and each rank's device, and chooses again if a GPU does not work."""

import contextlib
import socket
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

from shardcheck.data.quantities import counted
from shardcheck.errors import BadInput
from shardcheck.launch.cluster import Cluster, join
from shardcheck.launch.gpus import Gpus, lease, visible_gpus
from shardcheck.launch.torchrun import this_worker
from shardcheck.options import MAX_RANKS, Options

T = TypeVar("T")

_ON_GPUS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "FLASH_ATTENTION_DETERMINISTIC": "1",
    # torch has two sets of TF32 flags, and raises if we set one and the program the other.
    "NVIDIA_TF32_OVERRIDE": "0",
    # NCCL would listen on a fixed port for its diagnostics client.
    "NCCL_RAS_ENABLE": "0",
}


class UnusableGpus(Exception):
    """The ranks could not work on these GPUs; on any GPU, if `ids` is empty."""

    def __init__(self, problem: str, ids: Collection[str]) -> None:
        super().__init__(problem)
        self.problem, self.ids = problem, ids


@dataclass(frozen=True)
class Choice:
    backend: str
    gpus: int
    reason: str


@dataclass(frozen=True)
class Placement:
    """Where the ranks of a check run. It has nothing to do with a DTensor's placements."""

    backend: str
    world_size: int
    gpus: tuple[str, ...] = ()
    """Their ids, as CUDA_VISIBLE_DEVICES gives them; empty on the CPU."""
    reason: str = ""
    is_demanded: bool = False
    """The user asked for GPUs, so there is no fall-back to the CPU."""
    cluster: Cluster | None = None
    """Under torchrun. `gpus` are then this node's."""
    nccl_alone: bool = False
    """The default group has no gloo beside NCCL, so CPU collectives fail as in a real run."""
    gpu_name: str | None = None
    """What the pretend GPU of a rank that has only a CPU is called."""

    def gpu_index(self, rank: int) -> int:
        local_rank = self.cluster.members[rank].worker.local_rank if self.cluster else rank
        return local_rank % len(self.gpus)

    @property
    def local_ranks(self) -> int:
        return self.cluster.worker.local_world_size if self.cluster else self.world_size

    @property
    def shares_gpus(self) -> bool:
        return 0 < len(self.gpus) < self.local_ranks

    def environment(self, rank: int) -> dict[str, str]:
        """The variables that a rank gets on top of the caller's."""
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
        if self.cluster is None:
            environment |= as_under_torchrun(rank, self.world_size)
        if self.gpus:
            environment |= _ON_GPUS
        if self.backend == "nccl" and self.shares_gpus:
            # NCCL refuses two ranks on one GPU of one host.
            environment["NCCL_HOSTID"] = f"shardcheck-rank-{rank}"
        return environment

    @property
    def ranks_per_node(self) -> int:
        if self.local_ranks < self.world_size:
            return self.local_ranks
        # Pretend that there are two nodes where possible, so that HSDP without a mesh has replicas.
        halves = self.world_size > 2 and self.world_size % 2 == 0
        return self.world_size // 2 if halves else self.world_size

    @property
    def devices(self) -> tuple[str, ...]:
        if not self.gpus:
            return ("cpu",) * self.world_size
        return tuple(f"cuda:{self.gpus[self.gpu_index(rank)]}" for rank in range(self.world_size))


def as_under_torchrun(rank: int, world_size: int) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        # Scripts read these; the group itself meets through a file, so no port can collide.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def choose(options: Options, world_size: int, gpus: int, problem: str = "") -> Choice:
    """An explicit backend or device never falls back; `auto` says what it chose and why.

    `gpus` is the number of those that may work, and `problem` what is wrong with the others.
    """
    if options.demands_gpus:
        return _choose_on_gpus(options, world_size, gpus, problem)
    if options.demands_cpu:
        return Choice("gloo", 0, "")
    if gpus >= world_size:
        return Choice("nccl", world_size, "Chose NCCL: there is a GPU for each rank.")
    shortage = f"{world_size} ranks would share {gpus} GPU(s)" if gpus else "no GPU was found"
    return Choice("gloo", 0, f"Chose gloo on the CPU: {problem or shortage}.")


def _choose_on_gpus(options: Options, world_size: int, gpus: int, problem: str) -> Choice:
    if not gpus:
        flag = "--backend nccl" if options.backend == "nccl" else "--device cuda"
        remedy = "mend that" if problem else "run on a GPU machine"
        raise BadInput(
            f"{flag} needs a GPU, and {problem or 'torch finds none'}.",
            f"{remedy}, or use --device cpu in place of {flag}.",
        )
    if gpus >= world_size:
        return Choice("gloo" if options.backend == "gloo" else "nccl", world_size, "")
    sharing = f"{world_size} ranks share {gpus} GPU(s)"
    if problem:
        sharing += f" ({problem})"
    if options.backend == "nccl":
        return Choice("nccl", gpus, f"{sharing}; NCCL takes each rank for a machine of its own.")
    return Choice("gloo", gpus, f"{sharing}, so gloo carries the CUDA tensors.")


def on_working_devices(
    check: Callable[[Placement], T],
    options: Options,
    world_size: int,
    gpu_ids: Collection[str] = (),
) -> T:
    """Runs `check`, and again on other devices whenever its ranks find their GPUs unusable.

    `gpu_ids` are a config's. They count only if this machine has some of them.
    """
    gpus = Gpus() if options.demands_cpu else visible_gpus()
    if named := tuple(gpu for gpu in gpus.ids if gpu in gpu_ids):
        gpus = Gpus(named, gpus.problem)
    while True:
        with _place(options, world_size, gpus) as placement:
            try:
                return check(placement)
            except UnusableGpus as unusable:
                others = tuple(gpu for gpu in gpus.ids if gpu not in unusable.ids)
                gpus = Gpus(others if unusable.ids else (), unusable.problem)


@contextlib.contextmanager
def _place(options: Options, world_size: int, gpus: Gpus) -> Iterator[Placement]:
    if worker := this_worker():
        yield _among_workers(options, join(worker, gpus, options.timeout))
        return
    if world_size > MAX_RANKS:
        raise BadInput(
            f"{world_size:,} ranks are more than a check starts on one machine.",
            f"use at most {MAX_RANKS}; `shardcheck plan` and `memory` take far more.",
        )
    choice = choose(options, world_size, len(gpus.ids), gpus.problem)
    with lease(gpus.ids, choice.gpus) as leased:
        yield Placement(choice.backend, world_size, leased, choice.reason, options.demands_gpus)


def _among_workers(options: Options, cluster: Cluster) -> Placement:
    """torchrun's job owns its GPUs, so there is no lease. The node with the fewest decides."""
    members = cluster.members
    poorest = min(members, key=lambda each: len(each.gpus.ids) / each.worker.local_world_size)
    local_ranks, theirs = poorest.worker.local_world_size, poorest.gpus
    choice = choose(options, local_ranks, len(theirs.ids), theirs.problem)
    gpus = members[cluster.worker.rank].gpus.ids if choice.gpus else ()
    nodes = sum(member.worker.local_rank == 0 for member in members)
    reason = f"Joined torchrun's ranks on {counted(nodes, 'node')}. {choice.reason}".rstrip()
    return Placement(choice.backend, len(members), gpus, reason, options.demands_gpus, cluster)
