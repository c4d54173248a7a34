"""Checks a script. This runs behind the warm server."""

import contextlib
import pkgutil
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from shardcheck.data.libraries import library_of
from shardcheck.data.progress import Phase
from shardcheck.data.quantities import counted
from shardcheck.engine.experiments import Check
from shardcheck.engine.joined import in_one_process
from shardcheck.engine.launchers import read_line
from shardcheck.engine.resuming import launch_again
from shardcheck.judge.evidence import Expectations
from shardcheck.launch.placement import on_working_devices
from shardcheck.launch.protocol import announce
from shardcheck.options import DEFAULT_STEPS, MAX_RANKS, Options
from shardcheck.programs.script.extent import Extent
from shardcheck.programs.script.launch import Launch, LaunchLine
from shardcheck.programs.script.processes import OtherWorldSize
from shardcheck.programs.script.program import ScriptProgram
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.programs.script.winding_down import WindDown
from shardcheck.report.model import Report

if TYPE_CHECKING:
    from shardcheck.hf.config.launch_config import LaunchConfig

RANKS = 2
_RANKS_ONLY = {("num_processes",), ("num_machines",), ("gpu_ids",)}


def check_script(
    command: ScriptCommand, options: Options, line: LaunchLine, extent: Extent
) -> Report:
    launch = read_line(line, command.config)
    command = replace(command, launch=replace(launch, ranks=options.world_size or launch.ranks))
    asked = options.world_size
    if asked is None and launch.ranks is not None and launch.ranks <= MAX_RANKS:
        asked = launch.ranks
    config = read_launch_config(launch, asked)
    import_once(command)
    ranks = asked or (config.world_size if config else RANKS * min(launch.nodes, RANKS))
    steps = options.steps or DEFAULT_STEPS
    expected = Expectations(
        steps,
        is_third_party=True,
        is_script=True,
        finishes=extent.finish,
        fsdp_optional=options.fsdp_optional,
    )
    program = ScriptProgram(command, steps, config)
    extras = [partial(in_one_process, program)] if extent.joined else []
    if extent.resume is not None:
        extras.append(partial(launch_again, program, extent.resume))
    whole = replace(program, until=WindDown) if extent.finish else None
    check = Check(command.script.name, program, options, expected, extras, whole)
    try:
        report = on_working_devices(check.run, options, ranks, config.gpu_ids if config else ())
    except OtherWorldSize as spawned:
        if options.world_size or launch.ranks:
            raise
        return check_script(command, replace(options, world_size=spawned.ranks), line, extent)
    report = report.with_notes(*launch.notes)
    if config:
        # Trainer's settings also depend on the script's arguments, so the ranks have noted them.
        notes = config.file_notes if config.kind == "trainer" else config.notes
        return report.with_notes(*notes).with_check("config", config.findings)
    if launch.ranks not in (None, ranks) or launch.nodes > 1:
        report = report.with_notes(_scaling_note(launch, ranks))
    takes_config = any(library_of(name).takes_config for name in command.script.imports)
    if "not-sharded" in report.causes and takes_config:
        hint = "If an accelerate config switches FSDP on for this script, pass it as --config."
        return report.with_notes(hint)
    return report


def read_launch_config(launch: Launch, ranks: int | None) -> "LaunchConfig | None":
    if launch.config is None and launch.config_values.keys() <= _RANKS_ONLY:
        return None
    # A plain script need not wait for accelerate and transformers.
    from shardcheck.hf.config.reading import read_config

    return read_config(launch.config, world_size=ranks, launcher_flags=launch.config_values)


def _scaling_note(launch: Launch, ranks: int) -> str:
    asked = counted(launch.nodes, "node")
    if launch.ranks is not None:
        asked = f"{counted(launch.ranks, 'rank')} on {asked}"
    return f"The launch line is for {asked}; it is checked on {counted(ranks, 'local rank')}."


def import_once(command: ScriptCommand) -> None:
    """What is imported before the fork need not be imported by every rank of both runs."""
    announce(Phase.IMPORTS)
    names = []
    for name in sorted(command.script.imports):
        library = library_of(name)
        if library.preload != "never":
            names.append(name)
        names += library.also_imports
    for name in names:
        # The script may never reach this import. If it does, it meets the error itself.
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)
