"""`shardcheck run`"""

from pathlib import Path

import click

from shardcheck import api
from shardcheck.cli.flags import output_flags, run_flags
from shardcheck.cli.output import Outputs, coloured, progress, show
from shardcheck.options import Options
from shardcheck.report import files


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option("--config", type=click.Path(), help="An accelerate YAML or a Trainer JSON.")
@click.option("--shrink", is_flag=True, help="Make from_pretrained return tiny random models.")
@click.option("--show-output", is_flag=True, help="Print what the script printed.")
@click.option("--log", type=click.Path(path_type=Path), help="Write what the script printed.")
@run_flags
@output_flags
def run(
    script: str,
    args: tuple[str, ...],
    module: bool,
    config: str | None,
    shrink: bool,
    show_output: bool,
    log: Path | None,
    options: Options,
    outputs: Outputs,
) -> int:
    """Run a training script's first steps with FSDP and without, and compare.

    Use it in place of torchrun or accelerate launch. All that follows SCRIPT is the script's.
    What the script writes, renames or deletes goes to a scratch folder.
    """
    command = api.ScriptCommand(api.find_script(script, module), args, config, shrink)
    log = log if api.is_rank_zero() else None
    if log:
        files.require_writable(log)
    with progress() as on_progress:
        report = api.check(api.jobs.ScriptJob(command, options), outputs.gate, on_progress)
    if show_output:
        show(coloured(report.output))
    try:
        return outputs.deliver(report)
    finally:
        if log:
            files.write(log, report.output)
