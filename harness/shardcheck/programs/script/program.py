"""Turns a rank into the process that a script expects, and runs the script in it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.fake_cuda.runtime import imitate_cuda
from shardcheck.integrations.hooks import ScriptRank, in_script, on_fake_cuda
from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, when_imported
from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.files.protect import protect_files
from shardcheck.programs.script.main_module import import_as_spawned_child, run_as_main
from shardcheck.programs.script.processes import (
    adopt_process_group,
    fork_all_children,
    spawn_in_place,
)
from shardcheck.programs.script.randomness import announce_draws, repeat_entropy
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.programs.script.trackers import switch_off_trackers
from shardcheck.programs.size_limit import guard_new_models, size_limit, weight_bytes
from shardcheck.record.probes import IN_SCRIPTS
from shardcheck.record.randomness import RandomState
from shardcheck.record.recorder import Recorder
from shardcheck.record.stopping import StopAfter

if TYPE_CHECKING:
    from shardcheck.hf.config.launch_config import LaunchConfig

Note = Callable[[str], None]

MAPPED_TO_CPU = "The script asks for CUDA or NCCL; they were mapped to the CPU and gloo."


@dataclass(frozen=True)
class ScriptProgram:
    command: ScriptCommand
    steps: int
    config: LaunchConfig | None
    probes = IN_SCRIPTS

    def run(self, recorder: Recorder) -> None:
        """For the order of these calls, see [Note: The order of patches]."""
        script, rank, note = self.command.script, recorder.rank, functools.cache(recorder.note)
        start = RandomState.capture()
        recorder.stop_policy = StopAfter(self.steps)
        # What precedes `mp.spawn` is meant to happen once, and happens here on every rank. So until
        # then only rank 0's changes to files count, and each other rank keeps its own apart.
        shared, own = rank.scratch / "files", rank.scratch / f"parent-{rank.index}"
        overlay = protect_files(own if script.spawns and rank.index else shared, rank.scratch)
        share_files = functools.cache(lambda: overlay.use_layer(shared))
        switch_off_trackers(script.folder)
        _watch_models(self.command.shrink, rank, note)
        _adapt_to_device(rank, overlay, note, share_files)
        self._imitate_launcher(rank, note)
        repeat_entropy(rank.index)
        announce_draws(recorder.loading_data)

        def become_child() -> None:
            start.restore()  # A seed that the parent sets does not reach a spawned child.
            import_as_spawned_child(script)

        spawn_in_place(share_files, become_child, rank.end)
        run_as_main(script, self.command.arguments)

    def _imitate_launcher(self, rank: Rank, note: Note) -> None:
        elastic = {"GROUP_RANK": "0", "ROLE_RANK": str(rank.index), "TORCHELASTIC_RUN_ID": "none"}
        os.environ.update({**elastic, **os.environ})
        if self.config:
            from shardcheck.programs.script.config import launch_with

            launch_with(self.config, note, rank.end)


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
        from shardcheck.hf import pretrained

        if shrink:
            pretrained.shrink_pretrained(note, rank.end)
        else:
            pretrained.weigh_before_loading(
                lambda name, model: limit.require(name, weight_bytes(model))
            )
        if shrink or device().type == "cpu":
            pretrained.replace_flash_attention(note)

    when_imported("transformers.modeling_utils", patch_transformers)


def _adapt_to_device(rank: Rank, overlay: Overlay, note: Note, on_join: Callable[[], None]) -> None:
    has_gpu = bool(rank.placement.gpus)
    mapped = "The script's NCCL was mapped to gloo." if has_gpu else MAPPED_TO_CPU
    group = adopt_process_group(on_join, lambda: note(mapped))
    reading = _on_paths(lambda path: overlay.view.find(path).source)
    editing, saving = _on_paths(overlay.for_editing), _on_paths(overlay.for_saving)
    in_script.apply(ScriptRank(has_gpu, group.has_nccl, reading, editing, saving, group.joining))
    if not has_gpu:
        place = DeviceMap(device(), lambda: note(mapped))
        imitate_cuda(place)
        on_fake_cuda.apply(place)
        fork_all_children()


def _on_paths(locate: Callable[[Any], str]) -> Function:
    """Native code also takes buffers and open files, which stay as they are."""
    return lambda value: locate(value) if isinstance(value, str | os.PathLike) else value
