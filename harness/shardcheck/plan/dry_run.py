"""Runs a program as one rank of any number: real FSDP, fake tensors, a fake process group."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardcheck.errors import BadInput
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.launch.isolation import ForkFailed, in_fork
from shardcheck.launch.protocol import announce
from shardcheck.options import require_count
from shardcheck.patching.versions import moved_api
from shardcheck.plan.fake.distributed import join_fake_group
from shardcheck.plan.fake.tensors import NeedsValues
from shardcheck.plan.rank import (
    MAX_FAKE_RANKS,
    DryRun,
    DryRunFailure,
    DryRunSetup,
    FakeRank,
    imitate_cluster,
    imitate_gpu,
)
from shardcheck.plan.workload import loads_whole, pad, require_positions, with_model_changed
from shardcheck.programs.scenario.loop import build_loop, take_step
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.checkpointing import force_train_mode
from shardcheck.scenario import Loop, Scenario

_LARGEST_BATCH = 2**25
"""While a batch is drawn, tensors of up to this many bytes are really computed."""


def dry_run(setup: DryRunSetup) -> DryRun:
    """Runs the program in a fork. If it fails and is small, runs it again with real values."""
    require_count("ranks", setup.world_size, MAX_FAKE_RANKS)
    run = _attempt(setup, with_values=False)
    return _attempt(setup, with_values=True) if run.failure and run.is_small else run


def _attempt(setup: DryRunSetup, with_values: bool) -> DryRun:
    program = setup.program
    if not isinstance(program, Scenario):
        # A scenario need not wait for all that runs a script to be imported.
        from shardcheck.plan.script.rank import run_script

        return run_script(program, setup, with_values)
    try:
        return in_fork(lambda: _ScenarioRank(program, setup, with_values).run(), setup.timeout)
    except ForkFailed as error:
        return DryRun(failure=DryRunFailure(str(error)))


class _ScenarioRank(FakeRank):
    def __init__(self, scenario: Scenario, setup: DryRunSetup, with_values: bool) -> None:
        super().__init__(setup, with_values)
        self._scenario = functools.reduce(with_model_changed, setup.changes, scenario)

    def run(self) -> DryRun:
        imitate_cluster(self._setup.world_size, self._workload)
        join_fake_group(self._setup.world_size)
        imitate_gpu(DeviceMap(torch.device("cpu")))
        with self._tensors:
            try:
                self._train()
            except BadInput:
                raise
            except (Exception, SystemExit) as error:
                if moved := moved_api(error):
                    raise moved from None
                if self._accountant.tracker.step and not isinstance(error, NeedsValues):
                    require_positions(self._unsharded, self._workload, error)
                return self._failed(error, is_genuine=self._with_values)
            return self._finished()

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
        self._result.is_in_eval = not self._unsharded.training
        gc.collect()
        self._accountant.wrapped(inventory, loads_whole(self._scenario, self._workload))
        self._accountant.follow()
        # The second step is the first to start with optimizer state, as every later one does.
        self._take_steps(loop, 1 if self._workload.forward_only else 2)
        # FSDP settles some things, such as the dtypes of its units, in its first forward.
        self._describe(Inventory({"": loop.model}, self._unsharded))

    def _loaded(self, model: nn.Module) -> None:
        """Called with the unsharded model, before the scenario wraps it."""
        self._unsharded = model
        self._describe_unsharded(model)
        nbytes = self._accountant.loaded(model)
        self._result.loaded_bytes = nbytes if loads_whole(self._scenario, self._workload) else 0
        self._announce("wrapping it")

    def _take_steps(self, loop: Loop, steps: int) -> None:
        tracker = self._accountant.tracker
        for step in range(1, steps + 1):
            self._announce(f"step {step} of {steps}")
            tracker.step, tracker.phase = step, "forward"
            take_step(self._scenario, loop)
            self._result.steps = step
            gc.collect()

    def _next_batch(self, draw: Callable[[], Any]) -> Any:
        with self._tensors.computing_up_to(_LARGEST_BATCH):
            batch = draw()
        self._result.batch = pad(batch, self._scenario, self._workload)
        return batch

    def _announce(self, text: str) -> None:
        announce(f"{self._setup.label}: {text}")
