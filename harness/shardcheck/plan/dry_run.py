"""Runs a Scenario as one rank of any number: real FSDP, fake tensors, a fake process group."""

import gc
import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from shardcheck.data.facts import Checkpointing
from shardcheck.data.finding import Location
from shardcheck.data.layout import Layout
from shardcheck.data.memory import Memory
from shardcheck.errors import BadInput
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.fake_cuda.runtime import imitate_cuda
from shardcheck.integrations.hooks import on_fake_cuda
from shardcheck.launch.isolation import ForkFailed, in_fork
from shardcheck.launch.protocol import announce
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.options import Workload, require_count
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.fsdp_on_cpu import enable_fsdp_on_cpu, set_ranks_per_node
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
from shardcheck.scenario import Loop, Scenario

MAX_RANKS = 65_536

_GPUS_PER_NODE = 8
_SMALL = 2**30
"""The most memory that a run may have needed so far, to be repeated with real values."""
_LARGEST_BATCH = 2**25
_ASSUMPTIONS = {
    "choice": "Assumed that routing is balanced: each top-k or argmax{at} picks all its "
    "alternatives, such as experts, equally often.",
    "number": "Assumed the values that are read{at}: a number is 1, all() holds, any() does not.",
    "computed": "Assumed that the first batches are typical: what is selected{at} depends on "
    "values, which were really computed. Other data or weights can take more.",
}


@dataclass(frozen=True)
class DryRunSetup:
    scenario: Scenario
    """At full size."""
    world_size: int
    workload: Workload
    timeout: float
    label: str = "dry run"
    train_mode: bool = False
    """Call `model.train()`, whatever the scenario and the workload say."""


@dataclass(frozen=True)
class Failure:
    error: str
    traceback: str = ""
    location: Location | None = None
    needs_values: bool = False
    is_genuine: bool = False
    """It happened with real tensors too, so it is not an effect of fake ones."""

    @property
    def where(self) -> str:
        return f" at {self.location}" if self.location else ""


@dataclass
class DryRun:
    """As much as was learnt before a failure."""

    layout: Layout | None = None
    wrapped: tuple[str, ...] = ()
    """The paths of FSDP's modules."""
    ties: tuple[tuple[str, ...], ...] = ()
    """The names of each tied parameter, before the model was wrapped."""
    collectives: list[tuple[str, int]] | None = None
    """Of the last step."""
    memory: Memory | None = None
    loaded_bytes: int = 0
    """What the whole model takes on the GPU before it is wrapped."""
    loaded_precision: str = ""
    is_small: bool = False
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    is_in_eval: bool = False
    inactive: tuple[str, ...] = ()
    """The modules whose checkpointing is switched on, and acts only in train mode."""
    optimizer_steps: int = 0
    batch: str | None = None
    """What it holds, if it is one of ours."""
    assumptions: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None


def dry_run(job: DryRunSetup) -> DryRun:
    """A small model that cannot do without its values is run again, and gets them."""
    require_count("ranks", job.world_size, MAX_RANKS)

    def attempt(computed: bool) -> DryRun:
        return in_fork(lambda: _FakeRank(job).run(computed), job.timeout)

    try:
        run = attempt(computed=False)
        return attempt(computed=True) if run.failure and run.is_small else run
    except ForkFailed as error:
        return DryRun(failure=Failure(str(error)))


class _FakeRank:
    def __init__(self, job: DryRunSetup) -> None:
        self._job, self._scenario, self._workload = job, job.scenario, job.workload
        self._result = DryRun()
        self._accountant = Accountant()
        self._tensors = FakeTensors(
            self._accountant.storages, self._accountant.transferred, self._note_assumption
        )

    def run(self, computed: bool) -> DryRun:
        _become_rank_zero(self._job.world_size, self._workload)
        result, accountant = self._result, self._accountant
        with self._tensors, self._tensors.computing_up_to(_SMALL if computed else 0):
            try:
                self._train()
            except BadInput:
                raise
            except (Exception, SystemExit) as error:
                if moved := moved_api(error):
                    raise moved from None
                if accountant.position.step and not isinstance(error, NeedsValues):
                    require_positions(self._unsharded, self._workload, error)
                result.failure = _failure_of(error, computed)
                result.is_small = accountant.highest_bytes() <= _SMALL
                return result
            result.memory = accountant.memory(self._workload)
        last = accountant.position.step
        result.collectives = [call[1:] for call in accountant.collectives if call[0] == last]
        result.checkpointing = accountant.checkpointing.fact()
        result.optimizer_steps = accountant.optimizer_steps
        if computed:
            self._note_assumption("computed")
        return result

    def _train(self) -> None:
        self._announce("building the model")
        loop = build_loop(self._scenario, rank=0, on_model=self._loaded)
        if self._job.train_mode:
            force_train_mode()
        elif self._workload.eval:
            loop.model.eval()
        loop.next_batch = self._prepared(loop.next_batch)
        inventory = Inventory({"": loop.model}, self._unsharded)
        self._result.layout = inventory.layout()
        paths = inventory.paths.items()
        self._result.wrapped = tuple(path for module, path in paths if is_fsdp_module(module))
        self._result.is_in_eval = not self._unsharded.training
        gc.collect()
        self._accountant.wrapped(inventory, loads_whole(self._scenario, self._workload))
        self._take_steps(loop, 1 if self._workload.forward_only else 2)
        # FSDP settles some things, such as whether the root reshards, in its first forward.
        self._result.layout = Inventory({"": loop.model}, self._unsharded).layout()

    def _loaded(self, model: nn.Module) -> None:
        self._unsharded = model
        parameters = Inventory({"": model}).layout().parameters.values()
        self._result.loaded_precision = short_dtypes(each.dtype for each in parameters)
        self._result.ties = tuple((each.name, *each.aliases) for each in parameters if each.aliases)
        nbytes = self._accountant.loaded(model)
        self._result.loaded_bytes = nbytes if loads_whole(self._scenario, self._workload) else 0
        self._announce("wrapping it")

    def _take_steps(self, loop: Loop, steps: int) -> None:
        position = self._accountant.position
        for step in range(1, steps + 1):
            self._announce(f"step {step} of {steps}")
            position.step, position.phase = step, "forward"
            take_step(self._scenario, loop)
            gc.collect()

    def _prepared(self, draw: Callable[[], Any]) -> Callable[[], Any]:
        def next_batch() -> Any:
            with self._tensors.computing_up_to(_LARGEST_BATCH):
                batch = draw()
            self._result.batch = pad(batch, self._scenario, self._workload)
            return batch

        return next_batch

    def _note_assumption(self, kind: str) -> None:
        place = self._accountant.position.place()
        if place.step and kind not in self._result.assumptions:
            where = place.module or current_user_line()
            self._result.assumptions[kind] = _ASSUMPTIONS[kind].format(
                at=f" in {where}" if where else ""
            )

    def _announce(self, text: str) -> None:
        announce(f"{self._job.label}: {text}")


def _become_rank_zero(world_size: int, workload: Workload) -> None:
    per_node = math.gcd(world_size, _GPUS_PER_NODE) if world_size > _GPUS_PER_NODE else world_size
    os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(per_node))
    enable_fsdp_on_cpu()
    set_ranks_per_node(per_node)
    fuse_attention()
    if not workload.cpu_kernels:
        use_gpu_defaults()
    join_fake_group(world_size)
    on_cpu = DeviceMap(torch.device("cpu"), on_use=lambda: None)
    imitate_cuda(on_cpu)
    on_fake_cuda.apply(on_cpu)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    torch.compiler.set_stance("force_eager")
    # A collection frees tensors, so it must come at the same moment in every run.
    gc.freeze()
    gc.disable()


def _failure_of(error: BaseException, computed: bool) -> Failure:
    text, location = describe_exception(error)
    if isinstance(error, NeedsValues):
        reason = f"{error} needs the values of a tensor that is too large to compute"
        return Failure(reason, text, location, needs_values=True)
    return Failure(f"{type(error).__name__}: {error}", text, location, is_genuine=computed)
