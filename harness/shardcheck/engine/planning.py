"""Makes the dry runs of `plan` and `memory` for any target. This runs behind the warm server."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardcheck.engine.targets import ScriptTarget, Target
from shardcheck.errors import BadInput
from shardcheck.options import Options, Workload
from shardcheck.plan.planner import setup_for
from shardcheck.plan.rank import DryRunSetup, DryScript
from shardcheck.plan.workload import enable_checkpointing
from shardcheck.programs.script.processes import OtherWorldSize
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.report.model import Report

_FOR_SCRIPTS = ("checkpointing", "load", "cpu_kernels")
"""The fields of a `Workload` that a script does not decide for itself."""
_OUR_FLAGS = ("-n", "--baseline", "--limit")


def with_setup(
    report_on: Callable[[DryRunSetup], Report],
    target: Target | ScriptTarget,
    options: Options,
    workload: Workload | None,
) -> Report:
    if isinstance(target, ScriptTarget):
        return _of_script(report_on, target, options, workload or Workload())
    return report_on(setup_for(target.load(options), options, workload))


def _of_script(
    report_on: Callable[[DryRunSetup], Report],
    target: ScriptTarget,
    options: Options,
    workload: Workload,
) -> Report:
    from shardcheck.engine.launchers import read_line
    from shardcheck.engine.scripts import RANKS, import_once, read_launch_config

    for name, value in vars(workload).items():
        if value and name not in _FOR_SCRIPTS:
            raise BadInput(
                f"--{name.replace('_', '-')} does not apply to a script, which has its own loop.",
                "leave it out, and give the script's own arguments after its name.",
            )
    launch = read_line(target.line, target.command.config)
    asked = options.world_size or launch.ranks
    command = replace(target.command, launch=replace(launch, ranks=asked))
    config = read_launch_config(launch, asked)
    config = config and config.for_dry_run()
    import_once(command)
    ranks = asked or (config.world_size if config else RANKS * launch.nodes)
    changes = (enable_checkpointing,) if workload.checkpointing else ()
    setup = DryRunSetup(DryScript(command, config), ranks, workload, options.timeout)
    try:
        report = report_on(replace(setup, changes=changes))
    except OtherWorldSize as spawned:
        if asked:
            raise
        return _of_script(report_on, target, replace(options, world_size=spawned.ranks), workload)
    report = report.with_notes(*launch.notes, *_misplaced_flags(command))
    if not (asked or (config and config.settings.ranks)):
        report = report.with_notes(f"No number of ranks is given, so it is {ranks}; see -n.")
    if config is None:
        return report
    # Trainer's settings also depend on the script's arguments, so the rank has noted them.
    notes = config.file_notes if config.kind == "trainer" else config.notes
    return report.with_notes(*notes).with_check("config", config.findings)


def _misplaced_flags(command: ScriptCommand) -> Iterator[str]:
    """A script that ignores `--limit` would otherwise seem to have kept to it."""
    source = command.script.file.read_text(errors="replace")
    for flag in dict.fromkeys(word.partition("=")[0] for word in command.arguments):
        if flag in _OUR_FLAGS and flag not in source:
            yield f"{flag} went to the script. If it is shardcheck's, put it before the name."
