"""A `Program` is the training code under check. `Run` sets a rank up and runs a program in it."""

from dataclasses import dataclass
from typing import Protocol

from shardcheck.data.configuration import Change
from shardcheck.data.facts import PretendGpu
from shardcheck.fake_cuda.devices import DeviceMap, wrap_gpu_indices
from shardcheck.fake_cuda.gpu_libraries import replace_gpu_libraries
from shardcheck.fake_cuda.kernels import add_cuda_kernels
from shardcheck.fake_cuda.runtime import imitate_cuda
from shardcheck.integrations.hooks import (
    Configuring,
    in_reference,
    on_fake_cuda,
    on_shared_gpus,
    when_configuring,
)
from shardcheck.launch.placement import Placement
from shardcheck.launch.rank import Rank
from shardcheck.oracles.reference.lockstep import Follower, Leader, PlainLeader
from shardcheck.oracles.reference.replicas import Replicas
from shardcheck.oracles.tape.taper import Taper
from shardcheck.parallel.fsdp_on_cpu import complete_gloo, enable_fsdp_on_cpu, set_ranks_per_node
from shardcheck.programs.compiling import (
    Compilation,
    hide_from_dynamo,
    keep_modes_across_compiled_calls,
)
from shardcheck.programs.dtensor_shapes import remember_result_shapes
from shardcheck.programs.size_limit import total_memory
from shardcheck.record.oracle import Oracle
from shardcheck.record.probes import IN_FSDP_RUN, IN_REFERENCE
from shardcheck.record.probes.checkpointing import force_train_mode
from shardcheck.record.probes.probe import Probe
from shardcheck.record.recorder import Recorder

# The replay holds the tapes, what autograd saves and the gradients, beside other programs.
_MEMORY_IN_TAPES = 3


class Program(Protocol):
    @property
    def probes(self) -> tuple[type[Probe], ...]:
        """The probes that this program's FSDP run needs in addition to `IN_FSDP_RUN`."""

    @property
    def probes_in_reference(self) -> tuple[type[Probe], ...]:
        """Those that its reference needs in addition to `IN_REFERENCE`."""

    def run(self, recorder: Recorder) -> None:
        """Train on one rank, whose default process group exists."""


@dataclass(frozen=True)
class Run:
    """A task for `run_ranks`.

    When two runs go side by side, each rank of the second follows the same rank of the first in
    lock step. The first is the FSDP run, or in some experiments another plain run.
    """

    program: Program
    plain: bool = False
    """Whether this is a reference run, in which FSDP's API works but shards nothing."""
    in_train_mode: bool = False
    """Whether to act as if the program called `model.train()` before each training pass."""
    compile: str | None = None
    """As in `Options`."""
    taped_steps: int = 0
    """How many steps to tape if the reference checks them too. With 0 there is no tape at all."""
    change: Change | None = None
    """A change to the program's configuration, which is tried as a fix."""
    ignores_plain_evaluation: bool = False

    def __call__(self, rank: Rank) -> None:
        adapt_fsdp_to(rank.placement)
        when_configuring.apply(Configuring(rank.emit, self.change))
        remember_result_shapes(rank)
        keep_modes_across_compiled_calls()
        probes = (*IN_FSDP_RUN, *self.program.probes)
        if self.plain:
            probes = (*IN_REFERENCE, *self.program.probes_in_reference)
        compilation = [Compilation(rank, self.compile)] if self.compile else []
        recorder = Recorder(rank, [*self._oracles(rank), *compilation], probes)
        recorder.ignores_plain_evaluation = self.ignores_plain_evaluation
        if self.compile:
            hide_from_dynamo(recorder)
        if self.in_train_mode:
            force_train_mode()
        try:
            self.program.run(recorder)
        except BaseException as error:
            recorder.crashed(error)
            raise
        recorder.finish()

    def _oracles(self, rank: Rank) -> list[Oracle]:
        if not self.plain:
            oracles: list[Oracle] = [Leader(rank)] if rank.link else []
            if self.taped_steps:
                limit = total_memory() // (rank.world_size * _MEMORY_IN_TAPES)
                oracles.append(Taper(rank, limit, self.taped_steps))
            return oracles
        replicas = Replicas(rank)
        in_reference.apply(None)
        if rank.run == 0:
            return [replicas, PlainLeader(rank)]
        return [replicas, Follower(rank, replicas)]


def adapt_fsdp_to(placement: Placement) -> None:
    """Makes FSDP work on this rank's device and backend. See [Note: The order of patches]."""
    if not placement.gpus:
        enable_fsdp_on_cpu()
    set_ranks_per_node(placement.ranks_per_node)
    if placement.shares_gpus:
        on_shared_gpus.apply(wrap_gpu_indices(len(placement.gpus), placement.local_ranks))
    if placement.backend == "gloo":
        complete_gloo()


def pretend_gpu(rank: Rank, place: DeviceMap) -> None:
    """Lets a program that was written for CUDA run in this rank, which has no GPU."""
    rank.emit(PretendGpu())
    imitate_cuda(place, rank.placement.gpu_name)
    add_cuda_kernels(place)
    replace_gpu_libraries(place.note)
    on_fake_cuda.apply(place)
