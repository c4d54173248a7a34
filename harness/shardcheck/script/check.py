"""Checks a script. This runs behind the warm server."""

import contextlib
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from shardcheck.compat.script_processes import OtherWorldSize
from shardcheck.engine import check_program
from shardcheck.launch.progress import announce
from shardcheck.launch.torchrun import on_its_ranks
from shardcheck.options import DEFAULT_STEPS, Options
from shardcheck.report.model import Report
from shardcheck.script.command import Command
from shardcheck.script.program import ScriptProgram

if TYPE_CHECKING:
    from shardcheck.hf.config.launch_config import LaunchConfig

RANKS = 2

_SAFE_TO_FORK = frozenset(
    {"accelerate", "datasets", "peft", "safetensors", "torch", "transformers"}
)
_USE_TRANSFORMERS = frozenset({"peft", "transformers", "trl"})


def check_script(command: Command, options: Options) -> Report:
    options = on_its_ranks(options)
    config = _read_config(command, options)
    _import_once(command)
    ranks = options.world_size or (config.world_size if config else RANKS)
    program = ScriptProgram(command, options.steps or DEFAULT_STEPS, config)
    try:
        report = check_program(
            program,
            options,
            title=command.script.name,
            world_size=ranks,
            gpu_ids=config.gpu_ids if config else (),
        )
    except OtherWorldSize as spawned:
        if options.world_size:
            raise
        return check_script(command, replace(options, world_size=spawned.ranks))
    if config:
        # Trainer's settings also depend on the script's arguments, so the ranks have noted them.
        notes = config.file_notes if config.kind == "trainer" else config.notes
        report = replace(report, notes=(*report.notes, *notes))
        report = report.with_check("config", config.findings)
    return replace(report, notes=(*report.notes, *_hints(command, report)))


def _read_config(command: Command, options: Options) -> "LaunchConfig | None":
    if command.config is None:
        return None
    # A plain script need not wait for accelerate and transformers.
    from shardcheck.hf.config.reading import read_config

    return read_config(command.config, world_size=options.world_size)


def _import_once(command: Command) -> None:
    """What is imported before the fork need not be imported by every rank of both runs."""
    announce("importing the script's libraries")
    script = command.script
    names = [name for name in sorted(script.imports) if name.partition(".")[0] in _SAFE_TO_FORK]
    if script.packages & _USE_TRANSFORMERS:
        names.append("shardcheck.compat.pretrained")
    if "trl" in script.packages:
        names += ["datasets", "transformers.Trainer"]
    for name in names:
        # The script may never reach this import. If it does, it meets the error itself.
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)


def _hints(command: Command, report: Report) -> Iterator[str]:
    packages = command.script.packages
    takes_config = "accelerate" in packages or packages & _USE_TRANSFORMERS
    if "not-sharded" in report.causes and takes_config and command.config is None:
        yield "If an accelerate config switches FSDP on for this script, pass it as --config."
