"""Runs an unmodified script as rank 0 of a dry run, and ends it after its second step."""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from shardcheck.data.events import Ending
from shardcheck.errors import BadInput, InternalError
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.launch.placement import Placement
from shardcheck.launch.protocol import announce
from shardcheck.launch.rank import Rank
from shardcheck.launch.watchdog import run_ranks
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.patching import Function, patch, patch_everywhere
from shardcheck.patching.versions import moved_api
from shardcheck.plan.fake.distributed import join_fake_group
from shardcheck.plan.fsdp_overrides import around_wrapping
from shardcheck.plan.rank import (
    DryRun,
    DryRunFailure,
    DryRunSetup,
    DryScript,
    FakeRank,
    imitate_cluster,
    imitate_gpu,
)
from shardcheck.plan.script.checkpoints import leave_out_weights
from shardcheck.plan.script.devices import Devices
from shardcheck.programs.script.early_variables import watch_variables
from shardcheck.programs.script.environment import enter_environment
from shardcheck.programs.script.files.protect import protect_files
from shardcheck.programs.script.inner_launcher import launch_in_place
from shardcheck.programs.script.main_module import import_as_spawned_child, run_as_main
from shardcheck.programs.script.processes import DefaultGroup, fork_all_children, spawn_in_place
from shardcheck.programs.script.trackers import switch_off_trackers
from shardcheck.record.autograd import in_backward
from shardcheck.record.models import Models, outermost
from shardcheck.record.probes.checkpointing import force_train_mode

_STEPS = 2
"""The second step is the first to start with optimizer state, as every later one does."""


def run_script(script: DryScript, setup: DryRunSetup, with_values: bool) -> DryRun:
    """It takes a real rank, since a script prints, exits, and may catch any exception."""

    def show_progress(_run: int, _rank: int, event: object) -> None:
        if isinstance(event, str):
            announce(f"{setup.label}: {event}")

    task = functools.partial(_run_in_rank, script, setup, with_values)
    [[log]] = run_ranks([task], Placement("gloo", 1), setup.timeout, show_progress)
    run = next((event for event in log.events if isinstance(event, DryRun)), None)
    run = run or DryRun(failure=_failure_of(log.ending, setup.timeout))
    return replace(run, output=log.output.decode(errors="replace"))


def _run_in_rank(script: DryScript, setup: DryRunSetup, with_values: bool, rank: Rank) -> None:
    with rank.own_code():
        fake = _ScriptRank(script, setup, with_values, rank)
    fake.run()


def _failure_of(ending: Ending | None, timeout: float) -> DryRunFailure:
    assert ending is not None
    if ending.kind == "bug":
        raise InternalError(ending.traceback)
    if ending.kind == "timeout":
        error = f"it had not taken {_STEPS} steps at the timeout of {timeout:g} s"
    else:
        error = ending.error or f"its process ended with status {ending.exit_code}"
    return DryRunFailure(error, ending.traceback, ending.location)


class _QuietDeviceMap(DeviceMap):
    def use(self) -> None:
        """That a dry run has no GPU needs no note."""
        self.is_used = True


class _ScriptRank(FakeRank):
    def __init__(
        self, script: DryScript, setup: DryRunSetup, with_values: bool, rank: Rank
    ) -> None:
        super().__init__(setup, with_values)
        self._command = script.command
        self._rank = replace(rank, placement=replace(rank.placement, world_size=setup.world_size))
        self._models = Models()
        self._seen: WeakSet[nn.Module] = WeakSet()
        """The modules of each model that FSDP has begun to wrap."""
        self._has_new_units = False
        self._has_optimizer = self._has_gradients = False
        self._pacemaker: Optimizer | None = None
        """The first optimizer to take a step. Its steps are the script's."""
        self._become_rank(script)
        self._follow_training()

    def run(self) -> NoReturn:
        self._rank.emit("starting the script")
        with self._tensors:
            try:
                run_as_main(self._command)
                threading._shutdown()  # type: ignore[attr-defined]
            except BaseException as error:
                self._crash(error)
            self._finish()

    def _become_rank(self, script: DryScript) -> None:
        """As `ScriptProgram.run`, and in its order, but with no other rank and no weights."""
        rank, command, note = self._rank, script.command, self._note
        nodes = script.config.settings.machines if script.config else command.launch.nodes
        # A real rank fills each new tensor with NaN, and here nothing would overwrite that.
        torch._C._set_deterministic_algorithms(False)
        join_fake_group(rank.world_size)
        imitate_cluster(rank.world_size, self._workload, nodes if nodes > 1 else None)
        overlay = protect_files(rank.scratch / "files", rank.scratch)
        switch_off_trackers(command.script.folder)
        leave_out_weights(self._accountant.storages, note, rank.end)
        place = _QuietDeviceMap(torch.device("cpu"), note)
        group = DefaultGroup(on_join=lambda: None, on_nccl=place.use)
        group.hide_until_joined()
        reading, editing, saving = overlay.for_native_code()
        in_script.apply(
            ScriptRank(
                has_gpu=False,
                has_nccl=False,
                for_reading=reading,
                for_editing=editing,
                for_saving=saving,
                joining_group=group.joining,
                note=note,
                after_step=lambda: "go on",
                save=lambda write, *_: write(),
            )
        )
        imitate_gpu(place)
        self._devices = Devices(self._accountant.storages, place)
        self._devices.follow()
        fork_all_children()
        enter_environment(command, rank, note)
        if script.config:
            from shardcheck.programs.script.config import launch_with

            launch_with(script.config, note, rank.end)
        spawn_in_place(lambda: None, lambda: import_as_spawned_child(command.script), rank.end)
        launch_in_place(command.launch, rank, note)
        watch_variables(rank, note)

    def _follow_training(self) -> None:
        def run_thread(real: Function, thread: threading.Thread) -> None:
            with self._tensors:  # A dispatch mode holds for one thread.
                real(thread)

        def crash_thread(real: Function, raised: threading.ExceptHookArgs) -> None:
            error = raised.exc_value
            if raised.thread is self._rank.thread and isinstance(error, Exception):
                self._crash(error)
            real(raised)

        def make_optimizer(real: Function, /, *args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            real(*args, **kwargs)

        def backward(real: Function, /, *args: Any, **kwargs: Any) -> None:
            real(*args, **kwargs)
            self._has_gradients = True

        def receive(*_args: Any, **_kwargs: Any) -> NoReturn:
            cause = "The script waits for an object from another rank, and a dry run has none."
            fix = "for a pipeline, `shardcheck run --html` has the plan of rank 0's stages."
            self._rank.end(BadInput(cause, fix))

        patch_everywhere(torch.distributed, "recv_object_list", receive)
        patch(threading.Thread, "_bootstrap_inner", run_thread)
        patch(threading, "excepthook", crash_thread)
        patch(Optimizer, "__init__", make_optimizer)
        patch(torch.autograd, "backward", backward)
        around_wrapping(self._before_wrapping, self._wrapping)
        if self._setup.train_mode:
            force_train_mode()
        register_module_forward_pre_hook(self._before_forward)
        self._accountant.follow()
        register_optimizer_step_post_hook(self._after_optimizer_step)

    def _before_wrapping(self, module: nn.Module) -> None:
        if module in self._seen:
            return
        model = outermost(module)
        is_new = not any(part in self._seen for part in model.modules())
        self._seen.update(model.modules())
        if not is_new:
            return
        self._rank.emit("wrapping the model")
        if _trains(model):
            self._describe_unsharded(model)
            self._apply_workload(model)

    def _apply_workload(self, model: nn.Module) -> None:
        if self._workload.load == "device":
            self._devices.put_on_gpu(model)
        elif self._workload.load == "meta":
            self._accountant.keep_on_host(model)
        on_gpu = self._devices.bytes_on_gpu(model)
        if on_gpu >= sum(parameter.nbytes for parameter in model.parameters()):
            self._result.loaded_bytes = on_gpu
        try:
            for change in self._setup.changes:
                change(model)
        except BadInput as error:
            self._rank.end(error)

    @contextlib.contextmanager
    def _wrapping(self) -> Iterator[None]:
        tracker, storages = self._accountant.tracker, self._accountant.storages
        before = tracker.phase, storages.allocates_on_gpu
        self._has_new_units = storages.allocates_on_gpu = True
        tracker.phase = tracker.phase if tracker.step else "wrap"
        try:
            yield
        finally:
            tracker.phase, storages.allocates_on_gpu = before

    def _before_forward(self, module: nn.Module, inputs: object) -> None:
        tracker = self._accountant.tracker
        if not self._rank.is_this_process or in_backward() or (tracker.depth and tracker.step):
            return
        with self._rank.own_code():
            if not self._take_in(module):
                return
            if not tracker.step:
                self._rank.thread = threading.current_thread()
                self._begin_step()
            elif self._has_gradients and not self._has_optimizer:
                self._note("The script has no optimizer, so each backward pass counts as a step.")
                self._end_step()

    def _take_in(self, module: nn.Module) -> bool:
        """Whether the module is part of a model that is sharded or trained.

        The inventory would keep any other alive, though a script may delete it to make room.
        """
        models = self._models
        if module in models.inventory.paths and not self._has_new_units:
            return True
        if all(parameter.is_meta for parameter in module.parameters()):
            return False  # It has none, or is only called to count its operations.
        is_trained = torch.is_grad_enabled() and _trains(module)
        if not (is_trained or any(map(is_fsdp_module, module.modules()))):
            self._devices.put_on_gpu(module)
            return module in models.inventory.paths
        self._has_new_units = False
        model = outermost(module)
        models.add(model)
        if _trains(model):
            self._result.is_in_eval = not module.training
        self._accountant.watch(models.inventory)
        self._describe(models.inventory)
        return True

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._accountant.tracker.step:  # It only makes its state, as for loading some.
            self._accountant.tracker.phase = "load"
            return
        self._pacemaker = self._pacemaker or optimizer
        if optimizer is self._pacemaker:
            with self._rank.own_code():
                self._end_step()

    def _begin_step(self) -> None:
        gc.collect()
        tracker, self._has_gradients = self._accountant.tracker, False
        tracker.step, tracker.phase = tracker.step + 1, "forward"
        self._rank.emit(f"step {tracker.step} of {_STEPS}")

    def _end_step(self) -> None:
        self._result.steps += 1
        if self._result.steps == _STEPS:
            self._finish()
        self._begin_step()

    def _finish(self) -> NoReturn:
        with self._rank.own_code():
            if not self._accountant.tracker.step:
                error = "it ended before it called a model that is sharded or trained"
                self._result.failure = DryRunFailure(error)
                self._end(self._result)
            self._describe(self._models.inventory)
            self._accountant.leave_out_the_host()
            self._result.batch = _described(self._accountant.largest_input)
            self._end(self._finished())

    def _crash(self, error: BaseException) -> NoReturn:
        if bad := error if isinstance(error, BadInput) else moved_api(error):
            self._rank.end(bad)
        # Even with real values, it has had no weights and no answer from another rank.
        self._end(self._failed(error, is_genuine=False))

    def _end(self, result: DryRun) -> NoReturn:
        self._rank.emit(result)
        self._rank.end(Ending("finished"))

    def _note(self, text: str) -> None:
        if text not in self._result.notes:
            self._result.notes += (text,)


def _trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _described(shape: tuple[int, ...]) -> str:
    size = " x ".join(f"{length:,}" for length in shape)
    largest = f", whose largest input was {size}" if size else ""
    return (
        f"The peak is that of the script's first steps{largest}. "
        "A longer batch, an evaluation, a save or another model later on can take more."
    )
