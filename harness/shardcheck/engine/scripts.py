"""Checks a script. This runs behind the warm server."""

import contextlib
import pkgutil
from dataclasses import replace

from shardcheck.data.libraries import library_of
from shardcheck.engine.experiments import Check
from shardcheck.judge.evidence import Expectations
from shardcheck.launch.placement import on_working_devices
from shardcheck.launch.protocol import announce
from shardcheck.options import DEFAULT_STEPS, Options
from shardcheck.programs.script.processes import OtherWorldSize
from shardcheck.programs.script.program import ScriptProgram
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.report.model import Report

RANKS = 2


def check_script(command: ScriptCommand, options: Options) -> Report:
    config = None
    if command.config is not None:
        # A plain script need not wait for accelerate and transformers.
        from shardcheck.hf.config.reading import read_config

        config = read_config(command.config, world_size=options.world_size)
    _import_once(command)
    ranks = options.world_size or (config.world_size if config else RANKS)
    steps = options.steps or DEFAULT_STEPS
    expected = Expectations(steps, is_third_party=True, is_script=True)
    check = Check(command.script.name, ScriptProgram(command, steps, config), options, expected)
    try:
        report = on_working_devices(check.run, options, ranks, config.gpu_ids if config else ())
    except OtherWorldSize as spawned:
        if options.world_size:
            raise
        return check_script(command, replace(options, world_size=spawned.ranks))
    if config:
        # Trainer's settings also depend on the script's arguments, so the ranks have noted them.
        notes = config.file_notes if config.kind == "trainer" else config.notes
        return report.with_notes(*notes).with_check("config", config.findings)
    takes_config = any(library_of(name).takes_config for name in command.script.imports)
    if "not-sharded" in report.causes and takes_config:
        hint = "If an accelerate config switches FSDP on for this script, pass it as --config."
        return report.with_notes(hint)
    return report


def _import_once(command: ScriptCommand) -> None:
    """What is imported before the fork need not be imported by every rank of both runs."""
    announce("importing the script's libraries")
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
