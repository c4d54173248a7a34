"""Turns a rank into the process that a script expects, and runs the script in it."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from shardcheck.data.progress import Request
from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.launch.device import device
from shardcheck.launch.groups import cpu_group
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, patched
from shardcheck.programs.program import pretend_gpu
from shardcheck.programs.script.early_variables import watch_variables
from shardcheck.programs.script.environment import enter_environment
from shardcheck.programs.script.files.protect import protect_files
from shardcheck.programs.script.inner_launcher import launch_in_place
from shardcheck.programs.script.main_module import import_as_spawned_child, run_as_main
from shardcheck.programs.script.model_size import limit_model_size
from shardcheck.programs.script.outbound import withhold
from shardcheck.programs.script.processes import (
    DefaultGroup,
    fork_all_children,
    note_spawned_children,
    spawn_in_place,
)
from shardcheck.programs.script.randomness import announce_draws, repeat_entropy
from shardcheck.programs.script.running import RunningScript
from shardcheck.programs.script.save_watcher import SaveWatcher
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.programs.script.trackers import switch_off_trackers
from shardcheck.record.probes import IN_SCRIPTS
from shardcheck.record.probes.training_state import TrainingStateProbe
from shardcheck.record.randomness import RandomState
from shardcheck.record.recorder import Recorder
from shardcheck.record.stopping import StopAfter, StopPolicy

if TYPE_CHECKING:
    from shardcheck.hf.config.launch_config import LaunchConfig

_AddNote = Callable[[str], None]
"""Adds a line to the notes of the report."""


@dataclass(frozen=True)
class ScriptProgram:
    """Runs an unmodified script, and stops it after `steps` optimizer steps."""

    command: ScriptCommand
    steps: int
    config: "LaunchConfig | None"
    until: Callable[[RunningScript], StopPolicy] | None = None
    """Makes another policy than stopping after `steps`."""
    files: str | None = None
    """The overlay's layer of an earlier launch, to start from."""
    probes = IN_SCRIPTS
    probes_in_reference = (TrainingStateProbe,)

    def run(self, recorder: Recorder) -> None:
        """For the order of these calls, see [Note: The order of patches]."""
        script, rank, note = self.command.script, recorder.rank, functools.cache(recorder.note)
        initial_rng_state = RandomState.capture()
        # A script's code before `mp.spawn` is meant to run once, in the parent, but here it runs on
        # every rank. So until the spawn only rank 0 writes to the overlay layer that the ranks
        # share, and each other rank writes to a layer of its own that is then dropped.
        shared, own = rank.scratch / "files", rank.scratch / f"parent-{rank.index}"
        if self.files:
            _take_over(self.files, shared, rank)
        overlay = protect_files(own if script.spawns and rank.index else shared, rank.scratch)
        share_files = functools.cache(lambda: overlay.use_layer(shared))
        running = RunningScript(recorder, self.steps, overlay, SaveWatcher(recorder, overlay))
        recorder.stop_policy = self.until(running) if self.until else StopAfter(self.steps)
        switch_off_trackers(script.folder)
        size_limit = limit_model_size(self.command, rank, note)
        _adapt_to_rank(running, note, share_files)
        enter_environment(self.command, rank, note)
        if self.config:
            # Imported here, so that a plain script need not wait for accelerate and transformers.
            from shardcheck.programs.script.config import launch_with

            launch_with(self.config, note, rank.end)
        repeat_entropy(rank.index)
        announce_draws(recorder.loading_data)

        def become_child() -> None:
            # A seed that the parent sets does not reach a spawned child.
            initial_rng_state.restore()
            import_as_spawned_child(script)

        spawn_in_place(share_files, become_child, rank.end)
        _crash_with_the_training_thread(recorder)
        launch_in_place(self.command.launch, rank, note, share_files, initial_rng_state.restore)
        watch_variables(rank, note)
        withhold(lambda: recorder.stop_policy.may_reach_the_end, note)
        with size_limit:
            run_as_main(self.command)
        # Like the interpreter, wait for the threads that are no daemons: one may hold the loop.
        threading._shutdown()  # type: ignore[attr-defined]


def _take_over(layer: str, target: Path, rank: Rank) -> None:
    if rank.index == 0:
        Path(layer).rename(target)
    dist.barrier(cpu_group())


def _crash_with_the_training_thread(recorder: Recorder) -> None:
    """Python only prints an exception in a thread, and the script would seem to end well."""

    @patched(threading, "excepthook")
    def crash(original: Function, raised: threading.ExceptHookArgs) -> None:
        error = raised.exc_value
        ends_well = isinstance(error, SystemExit) and not error.code
        if raised.thread is recorder.rank.thread and error and not ends_well:
            recorder.crashed(error)
            recorder.rank.crash(error)
        original(raised)


def _adapt_to_rank(script: RunningScript, note: _AddNote, on_join: Function) -> None:
    """Patches the process group and the integrated libraries, and without a GPU imitates CUDA."""
    recorder, rank, overlay = script.recorder, script.recorder.rank, script.overlay
    has_gpu = bool(rank.placement.gpus)
    place = DeviceMap(device(), note)
    on_nccl = functools.partial(note, "The script's NCCL was mapped to gloo.")
    group = DefaultGroup(on_join, on_nccl if has_gpu else place.use)
    group.hide_until_joined()
    reading, editing, saving = overlay.for_native_code()

    def after_step() -> Request:
        if (request := recorder.stop_policy.request()) != "go on":
            recorder.close_step()  # What the framework does next is no part of the step.
        return request

    in_script.apply(
        ScriptRank(
            has_gpu,
            group.has_nccl,
            reading,
            editing,
            saving,
            group.joining,
            note,
            after_step,
            script.saves.save,
        )
    )
    if has_gpu:
        note_spawned_children(note)
    else:
        pretend_gpu(rank, place)
        fork_all_children()
