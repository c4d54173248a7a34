"""Runs a Scenario as one rank of any number: real FSDP, fake tensors, a fake process group."""

import functools
import gc
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardcheck.data.facts import Checkpointing
from shardcheck.data.finding import Location
from shardcheck.data.layout import Layout
from shardcheck.data.memory import Memory
from shardcheck.data.parallelism import Parallelism
from shardcheck.errors import BadInput
from shardcheck.fake_cuda.attention import attend_on_dtensors
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.fake_cuda.gpu_libraries import replace_gpu_libraries
from shardcheck.fake_cuda.runtime import imitate_cuda
from shardcheck.integrations.hooks import on_fake_cuda
from shardcheck.launch.isolation import ForkFailed, in_fork
from shardcheck.launch.protocol import announce
from shardcheck.launch.rank import seed_everything
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.options import Workload, require_count
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.fsdp_on_cpu import enable_fsdp_on_cpu, set_ranks_per_node
from shardcheck.parallel.meshes import MeshWatcher
from shardcheck.patching.user_code import current_user_line
from shardcheck.patching.versions import moved_api
from shardcheck.plan.accountant import Accountant
from shardcheck.plan.describe import short_dtypes
from shardcheck.plan.fake.distributed import join_fake_group
from shardcheck.plan.fake.gpu_kernels import fuse_attention, use_gpu_defaults
from shardcheck.plan.fake.tensors import FakeTensors, NeedsValues
from shardcheck.plan.workload import loads_whole, pad, require_positions
from shardcheck.programs.scenario.loop import build_loop, take_step
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.checkpointing import force_train_mode
from shardcheck.record.probes.meshes import parallelism_of
from shardcheck.scenario import Loop, Scenario

_MAX_FAKE_RANKS = 65_536
_GPUS_PER_NODE = 8
_MAX_REAL_BYTES = 2**30
"""A failed dry run is repeated with real values only if its peak so far was at most this."""
_LARGEST_BATCH = 2**25
"""While a batch is drawn, tensors of up to this many bytes are really computed."""
_ASSUMPTIONS = {
    "choice": "Assumed that routing is balanced: each top-k or argmax{at} picks all its "
    "alternatives, such as experts, equally often.",
    "number": "Assumed the values that are read{at}: a number is 1, all() holds, any() does not.",
    "computed": "Assumed that the first batches are typical: what is selected{at} depends on "
    "values, which were really computed. Other data or weights can take more.",
}
"""The report's note for each kind of assumption that `FakeTensors` makes."""


@dataclass(frozen=True)
class DryRunSetup:
    scenario: Scenario
    """The scenario at full size, from `at_full_size`."""
    world_size: int
    workload: Workload
    timeout: float
    label: str = "dry run"
    """The prefix of the progress messages."""
    train_mode: bool = False
    """Call `model.train()`, whatever the scenario and the workload say."""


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
    batch: str | None = None
    """A sentence that describes the batch, if shardcheck generated it."""
    assumptions: dict[str, str] = field(default_factory=dict)
    failure: DryRunFailure | None = None


def dry_run(setup: DryRunSetup) -> DryRun:
    """Runs the scenario in a fork. If it fails and is small, runs it again with real values."""
    require_count("ranks", setup.world_size, _MAX_FAKE_RANKS)

    def attempt(with_values: bool) -> DryRun:
        return in_fork(lambda: _FakeRank(setup).run(with_values), setup.timeout)

    try:
        run = attempt(with_values=False)
        return attempt(with_values=True) if run.failure and run.is_small else run
    except ForkFailed as error:
        return DryRun(failure=DryRunFailure(str(error)))


class _FakeRank:
    """Rank 0 of a dry run. It monkey-patches torch irreversibly, so it must live in a fork."""

    def __init__(self, setup: DryRunSetup) -> None:
        self._setup, self._scenario, self._workload = setup, setup.scenario, setup.workload
        self._result = DryRun()
        self._meshes = MeshWatcher()
        self._accountant = Accountant()
        self._tensors = FakeTensors(
            self._accountant.storages, self._accountant.note_collective, self._note_assumption
        )

    def run(self, with_values: bool) -> DryRun:
        _become_rank_zero(self._setup.world_size, self._workload)
        result, accountant = self._result, self._accountant
        with self._tensors, self._tensors.computing_up_to(_MAX_REAL_BYTES if with_values else 0):
            try:
                self._train()
            except BadInput:
                raise
            except (Exception, SystemExit) as error:
                if moved := moved_api(error):
                    raise moved from None
                if accountant.tracker.step and not isinstance(error, NeedsValues):
                    require_positions(self._unsharded, self._workload, error)
                result.failure = _failure_of(error, with_values)
                result.is_small = accountant.highest_bytes() <= _MAX_REAL_BYTES
                return result
            result.memory = accountant.memory(self._workload)
        result.collectives = accountant.collectives.get(accountant.tracker.step, [])
        result.checkpointing = accountant.checkpointing.fact()
        result.optimizer_steps = accountant.optimizer_steps
        if with_values:
            self._note_assumption("computed")
        return result

    def _train(self) -> None:
        self._announce("building the model")
        loop = build_loop(self._scenario, rank=0, on_model=self._loaded)
        if self._setup.train_mode:
            force_train_mode()
        elif self._workload.eval:
            loop.model.eval()
        loop.next_batch = functools.partial(self._next_batch, loop.next_batch)
        inventory = Inventory({"": loop.model}, self._unsharded)
        self._describe(inventory)
        paths = inventory.paths.items()
        self._result.wrapped = tuple(path for module, path in paths if is_fsdp_module(module))
        self._result.is_in_eval = not self._unsharded.training
        gc.collect()
        self._accountant.wrapped(inventory, loads_whole(self._scenario, self._workload))
        # The second step is the first to start with optimizer state, as every later one does.
        self._take_steps(loop, 1 if self._workload.forward_only else 2)
        # FSDP settles some things, such as whether the root reshards, in its first forward.
        self._describe(Inventory({"": loop.model}, self._unsharded))

    def _describe(self, inventory: Inventory) -> None:
        self._result.layout = inventory.layout()
        self._result.parallelism = parallelism_of(inventory, self._meshes)

    def _loaded(self, model: nn.Module) -> None:
        """Called with the unsharded model, before the scenario wraps it."""
        self._unsharded = model
        parameters = Inventory({"": model}).layout().parameters.values()
        self._result.loaded_precision = short_dtypes(each.dtype for each in parameters)
        self._result.ties = tuple((each.name, *each.aliases) for each in parameters if each.aliases)
        nbytes = self._accountant.loaded(model)
        self._result.loaded_bytes = nbytes if loads_whole(self._scenario, self._workload) else 0
        self._announce("wrapping it")

    def _take_steps(self, loop: Loop, steps: int) -> None:
        tracker = self._accountant.tracker
        for step in range(1, steps + 1):
            self._announce(f"step {step} of {steps}")
            tracker.step, tracker.phase = step, "forward"
            take_step(self._scenario, loop)
            gc.collect()

    def _next_batch(self, draw: Callable[[], Any]) -> Any:
        with self._tensors.computing_up_to(_LARGEST_BATCH):
            batch = draw()
        self._result.batch = pad(batch, self._scenario, self._workload)
        return batch

    def _note_assumption(self, kind: str) -> None:
        point = self._accountant.tracker.point()
        if point.step and kind not in self._result.assumptions:
            where = point.module or current_user_line()
            at = f" in {where}" if where else ""
            self._result.assumptions[kind] = _ASSUMPTIONS[kind].format(at=at)

    def _announce(self, text: str) -> None:
        announce(f"{self._setup.label}: {text}")


def _become_rank_zero(world_size: int, workload: Workload) -> None:
    """Makes this process look like rank 0 of a GPU cluster, with a GPU's choice of kernels."""
    per_node = math.gcd(world_size, _GPUS_PER_NODE) if world_size > _GPUS_PER_NODE else world_size
    os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(per_node))
    enable_fsdp_on_cpu()
    set_ranks_per_node(per_node)
    fuse_attention()
    attend_on_dtensors()
    if not workload.cpu_kernels:
        use_gpu_defaults()
    join_fake_group(world_size)
    on_cpu = DeviceMap(torch.device("cpu"))
    imitate_cuda(on_cpu)
    replace_gpu_libraries(on_cpu.note)
    on_fake_cuda.apply(on_cpu)
    seed_everything(0)
    torch.compiler.set_stance("force_eager")
    # Garbage collection frees tensors, so for a repeatable peak it runs only when we call it.
    gc.freeze()
    gc.disable()


def _failure_of(error: BaseException, with_values: bool) -> DryRunFailure:
    text, location = describe_exception(error)
    if isinstance(error, NeedsValues):
        reason = f"{error} needs the values of a tensor that is too large to compute"
        return DryRunFailure(reason, text, location, needs_values=True)
    return DryRunFailure(f"{type(error).__name__}: {error}", text, location, is_genuine=with_values)
