"""Turns a rank into the process that a script expects, and runs the script in it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardcheck.compat.cuda_on_cpu import imitate_cuda
from shardcheck.compat.cuda_placement import Placement, place_on
from shardcheck.compat.patching import when_imported
from shardcheck.compat.script_processes import (
    adopt_process_group,
    fork_all_children,
    spawn_in_place,
)
from shardcheck.compat.script_randomness import announce_draws, repeat_entropy
from shardcheck.compat.uploads import switch_off_uploads
from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.launch.size import guard_new_models, size_limit, weight_bytes
from shardcheck.record.randomness import RandomState
from shardcheck.record.recorder import Recorder
from shardcheck.script.command import Command
from shardcheck.script.files.protect import protect_files
from shardcheck.script.main_module import import_as_spawned_child, run_as_main
from shardcheck.script.probes import OptimizerStateProbe, watch_clipping, watch_token_weights
from shardcheck.script.source import Script

if TYPE_CHECKING:
    from shardcheck.hf.config.launch_config import LaunchConfig

Note = Callable[[str], None]

MAPPED_TO_CPU = "The script asks for CUDA or NCCL; they were mapped to the CPU and gloo."


@dataclass(frozen=True)
class ScriptProgram:
    command: Command
    steps: int
    config: LaunchConfig | None

    def run(self, recorder: Recorder) -> None:
        script, note = self.command.script, functools.cache(recorder.note)
        start = RandomState.capture()
        recorder.stop_after(self.steps)
        share_files = _protect_files(script, recorder.rank)
        switch_off_uploads(script.folder)
        _watch_models(self.command.shrink, recorder.rank, note)
        _adapt_to_device(note, share_files)
        self._imitate_launcher(recorder.rank, note)
        repeat_entropy(recorder.rank.index)
        announce_draws(recorder.loading_data)
        if not recorder.is_reference:
            watch_clipping(recorder.rank.emit)
            watch_token_weights(recorder.rank.emit)
            OptimizerStateProbe(recorder.rank.emit)

        def become_child() -> None:
            start.restore()  # A seed that the parent sets does not reach a spawned child.
            import_as_spawned_child(script)

        spawn_in_place(share_files, become_child, recorder.rank.end)
        run_as_main(script, self.command.arguments)

    def _imitate_launcher(self, rank: Rank, note: Note) -> None:
        elastic = {"GROUP_RANK": "0", "ROLE_RANK": str(rank.index), "TORCHELASTIC_RUN_ID": "none"}
        os.environ.update({**elastic, **os.environ})
        if self.config:
            from shardcheck.script.config import launch_with

            launch_with(self.config, note, rank.end)


def _protect_files(script: Script, rank: Rank) -> Callable[[], None]:
    """Returns the function that makes this rank see the run's files.

    What precedes `mp.spawn` is meant to happen once, and happens here on every rank. So until
    then only the first rank's changes count, and each other rank keeps its own apart.
    """
    shared, own = rank.scratch / "files", rank.scratch / f"parent-{rank.index}"
    overlay = protect_files(own if script.spawns and rank.index else shared, rank.scratch)
    return functools.cache(lambda: overlay.use_layer(shared))


def _watch_models(shrink: bool, rank: Rank, note: Note) -> None:
    smaller = "give the script a smaller model"
    fix = (
        f"{smaller}: --shrink only changes what `from_pretrained` loads."
        if shrink
        else f"add --shrink, under which `from_pretrained` returns a tiny model, or {smaller}."
    )
    limit = size_limit(device(), rank.world_size, fix, rank.end)
    guard_new_models(limit)

    def patch_transformers(_module: object) -> None:
        from shardcheck.compat import pretrained

        if shrink:
            pretrained.shrink_pretrained(note, rank.end)
        else:
            pretrained.weigh_before_loading(
                lambda name, model: limit.require(name, weight_bytes(model))
            )
        if shrink or device().type == "cpu":
            pretrained.replace_flash_attention(note)

    when_imported("transformers.modeling_utils", patch_transformers)


def _adapt_to_device(note: Note, on_join: Callable[[], None]) -> None:
    if device().type == "cuda":
        adopt_process_group(on_join, lambda: note("The script's NCCL was mapped to gloo."))
        return
    placement = Placement(device(), lambda: note(MAPPED_TO_CPU))
    adopt_process_group(on_join, placement.on_use)
    place_on(placement)
    imitate_cuda(placement)
    fork_all_children()
    when_imported("accelerate", _enable_accelerate)


def _enable_accelerate(_module: object) -> None:
    from shardcheck.compat.accelerate_on_cpu import enable_accelerate_on_cpu

    enable_accelerate_on_cpu()
