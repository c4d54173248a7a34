"""What the dry runs of scenarios and of scripts share: their set-up, their rank, their results."""

import gc
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardcheck.data.facts import Checkpointing
from shardcheck.data.finding import Location
from shardcheck.data.layout import Layout
from shardcheck.data.memory import Memory
from shardcheck.data.parallelism import Parallelism
from shardcheck.fake_cuda.attention import attend_on_dtensors
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.fake_cuda.gpu_libraries import replace_gpu_libraries
from shardcheck.fake_cuda.runtime import imitate_cuda
from shardcheck.integrations.hooks import on_fake_cuda
from shardcheck.launch.rank import seed_everything
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.options import GPUS_PER_NODE, Workload
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.fsdp_on_cpu import enable_fsdp_on_cpu, set_ranks_per_node
from shardcheck.parallel.meshes import MeshWatcher
from shardcheck.patching.user_code import current_user_line
from shardcheck.plan.accountant import Accountant
from shardcheck.plan.describe import short_dtypes
from shardcheck.plan.fake.gpu_kernels import fuse_attention, use_gpu_defaults
from shardcheck.plan.fake.tensors import FakeTensors, NeedsValues
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.meshes import parallelism_of
from shardcheck.scenario import Scenario

if TYPE_CHECKING:
    from shardcheck.hf.config.launch_config import LaunchConfig

MAX_FAKE_RANKS = 65_536
MAX_REAL_BYTES = 2**30
"""A failed dry run is repeated with real values only if its peak so far was at most this."""
_ASSUMPTIONS = {
    "choice": "Assumed that routing is balanced: each top-k or argmax{at} picks all its "
    "alternatives, such as experts, equally often.",
    "number": "Assumed the values that are read{at}: a number is 1, all() holds, any() does not.",
    "computed": "Assumed that the first batches are typical: what is selected{at} depends on "
    "values, which were really computed. Other data or weights can take more.",
}
"""The report's note for each kind of assumption that `FakeTensors` makes."""


@dataclass(frozen=True)
class DryScript:
    command: ScriptCommand
    config: "LaunchConfig | None"


@dataclass(frozen=True)
class DryRunSetup:
    program: Scenario | DryScript
    """A scenario is at full size, from `at_full_size`."""
    world_size: int
    workload: Workload
    timeout: float
    label: str = "dry run"
    """The prefix of the progress messages."""
    train_mode: bool = False
    """Call `model.train()`, whatever the program and the workload say."""
    changes: tuple[Callable[[nn.Module], object], ...] = ()
    """Each is called with the model that trains, before it is wrapped."""


@dataclass(frozen=True)
class DryRunFailure:
    error: str
    traceback: str = ""
    location: Location | None = None
    needs_values: bool = False
    is_genuine: bool = False
    """The error came with real values too, so it is not an effect of the fake tensors."""

    @property
    def where(self) -> str:
        return f" at {self.location}" if self.location else ""


@dataclass
class DryRun:
    """The results of a dry run. After a failure, the fields that were not reached stay empty."""

    layout: Layout | None = None
    wrapped: tuple[str, ...] = ()
    """The FQNs of the modules that FSDP wraps."""
    ties: tuple[tuple[str, ...], ...] = ()
    """The FQNs of each tied parameter, before the model was wrapped."""
    collectives: list[tuple[str, int]] | None = None
    """The name and the unsharded bytes of each collective in the last step."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    memory: Memory | None = None
    loaded_bytes: int = 0
    """What the whole model takes on the GPU before it is wrapped."""
    loaded_precision: str = ""
    is_small: bool = False
    """The run failed, and is small enough to be repeated with real values."""
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    is_in_eval: bool = False
    inactive: tuple[str, ...] = ()
    """The modules whose checkpointing is switched on, and acts only in train mode."""
    optimizer_steps: int = 0
    steps: int = 0
    """The training steps that were completed, with an optimizer or by hand."""
    largest_input: tuple[int, ...] = ()
    batch: str | None = None
    """A sentence that describes the batch, unless it is a scenario's own."""
    notes: tuple[str, ...] = ()
    """What was replaced in a script."""
    output: str = ""
    """What a script printed."""
    assumptions: dict[str, str] = field(default_factory=dict)
    failure: DryRunFailure | None = None


class FakeRank:
    """Rank 0 of a dry run. It monkey-patches torch irreversibly, so it must live in a fork."""

    def __init__(self, setup: DryRunSetup, with_values: bool) -> None:
        self._setup, self._workload, self._with_values = setup, setup.workload, with_values
        self._result = DryRun()
        self._meshes = MeshWatcher()
        self._accountant = Accountant()
        self._tensors = FakeTensors(
            self._accountant.storages,
            self._accountant.note_collective,
            self._note_assumption,
            MAX_REAL_BYTES if with_values else 0,
        )

    def _describe_unsharded(self, model: nn.Module) -> None:
        parameters = Inventory({"": model}).layout().parameters.values()
        self._result.loaded_precision = short_dtypes(each.dtype for each in parameters)
        self._result.ties = tuple((each.name, *each.aliases) for each in parameters if each.aliases)

    def _describe(self, inventory: Inventory) -> None:
        paths = inventory.paths.items()
        self._result.wrapped = tuple(path for module, path in paths if is_fsdp_module(module))
        self._result.layout = inventory.layout()
        self._result.parallelism = parallelism_of(inventory, self._meshes)

    def _finished(self) -> DryRun:
        result, accountant = self._result, self._accountant
        result.memory = accountant.memory(self._workload)
        result.collectives = accountant.collectives.get(result.steps, []) if result.steps else None
        result.checkpointing = accountant.checkpointing.fact()
        result.largest_input = accountant.largest_input
        result.optimizer_steps = accountant.optimizer_steps
        if self._with_values:
            self._note_assumption("computed")
        return result

    def _failed(self, error: BaseException, is_genuine: bool) -> DryRun:
        text, location = describe_exception(error)
        if isinstance(error, NeedsValues):
            reason = f"{error} needs the values of a tensor that is too large to compute"
            failure = DryRunFailure(reason, text, location, needs_values=True)
        else:
            reason = f"{type(error).__name__}: {error}"
            failure = DryRunFailure(reason, text, location, is_genuine=is_genuine)
        self._result.failure = failure
        self._result.is_small = self._accountant.highest_bytes() <= MAX_REAL_BYTES
        return self._result

    def _note_assumption(self, kind: str) -> None:
        point = self._accountant.tracker.point()
        if point.step and kind not in self._result.assumptions:
            where = point.module or current_user_line()
            at = f" in {where}" if where else ""
            self._result.assumptions[kind] = _ASSUMPTIONS[kind].format(at=at)


def imitate_cluster(world_size: int, workload: Workload, nodes: int | None = None) -> None:
    """Makes this process look like rank 0 of a GPU cluster, with a GPU's choice of kernels."""
    per_node = math.gcd(world_size, GPUS_PER_NODE) if world_size > GPUS_PER_NODE else world_size
    if nodes and world_size % nodes == 0:
        per_node = world_size // nodes
    os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(per_node))
    enable_fsdp_on_cpu()
    set_ranks_per_node(per_node)
    fuse_attention()
    attend_on_dtensors()
    if not workload.cpu_kernels:
        use_gpu_defaults()
    seed_everything(0)
    torch.compiler.set_stance("force_eager")
    # Garbage collection frees tensors, so for a repeatable peak it runs only when we call it.
    gc.freeze()
    gc.disable()


def imitate_gpu(place: DeviceMap) -> None:
    imitate_cuda(place)
    replace_gpu_libraries(place.note)
    on_fake_cuda.apply(place)
