"""The commands. Each returns its exit code, and its docstring is the text of `--help`.

All but `explain` build a job from their flags, and have the warm server run it.
"""

import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from shardcheck import api
from shardcheck.api import LaunchLine, ModelTarget, ScriptTarget, Target
from shardcheck.cli.flags import (
    any_target_flags,
    compile_flag,
    fsdp_optional_flag,
    model_flags,
    output_flags,
    report_flags,
    run_flags,
    size_flags,
    target_flags,
    timings_flag,
    watch_flag,
)
from shardcheck.cli.launch_line import ScriptCommandLine
from shardcheck.cli.optional_value import CompilingCommand
from shardcheck.cli.output import EXIT_CODES, Outputs, coloured, show
from shardcheck.cli.target_line import AnyTargetCommand
from shardcheck.cli.watching import watch_files
from shardcheck.data.quantities import parse_size
from shardcheck.errors import BadInput, closest
from shardcheck.judge.catalogue import CAUSES
from shardcheck.judge.cause import Cause, CheckName
from shardcheck.options import Load, Options, Workload
from shardcheck.report import files
from shardcheck.report.model import Report


@click.command(cls=CompilingCommand)
@target_flags
@size_flags
@fsdp_optional_flag
@compile_flag
@watch_flag
@timings_flag
@run_flags
@output_flags
def verify(
    target: Target, workload: Workload | None, watch: bool, options: Options, outputs: Outputs
) -> int:
    """Train a tiny model with FSDP and without, and compare.

    The target is a Scenario in a Python file, or a transformers model.
    """
    workload = workload or outputs.recorded_workload
    job = api.jobs.VerifyJob(target, options, workload, outputs.needs_plan)

    def check() -> Report:
        return outputs.delivered(outputs.run_job(job))

    if watch:
        watch_files(check, target.files, outputs)
    return EXIT_CODES[check().verdict]


@click.command(cls=ScriptCommandLine, context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option("--config", type=click.Path(), help="An accelerate YAML or a Trainer JSON.")
@click.option("--shrink", is_flag=True, help="Make the script's models tiny and random.")
@click.option("--shrink-set", multiple=True, metavar="NAME=VALUE", help="Shrink, and set a size.")
@click.option("--joined", is_flag=True, help="Also compare with one process on all the batches.")
@click.option("--no-finish", is_flag=True, help="End at the last compared step.")
@click.option("--resume", is_flag=True, help="Launch again on what was saved, and compare.")
@click.option("--resume-args", metavar='"..."', help="--resume, with these arguments added.")
@click.option("--show-output", is_flag=True, help="Print what the script printed.")
@click.option("--log", type=click.Path(path_type=Path), help="Write what the script printed.")
@fsdp_optional_flag
@compile_flag
@watch_flag
@timings_flag
@run_flags
@output_flags
def run(
    script: str,
    args: tuple[str, ...],
    module: bool,
    config: str | None,
    shrink: bool,
    shrink_set: tuple[str, ...],
    joined: bool,
    no_finish: bool,
    resume: bool,
    resume_args: str | None,
    show_output: bool,
    log: Path | None,
    watch: bool,
    launch_line: LaunchLine,
    options: Options,
    outputs: Outputs,
) -> int:
    """Run a training script's first steps with FSDP and without, and compare.

    It then winds the script down, and checks its evaluation, what it saves and its end.
    Use it in place of torchrun or accelerate launch, or in front of them: their flags are taken as
    they are. All that follows SCRIPT is the script's.
    What the script writes, renames or deletes goes to a scratch folder.
    """
    sizes, log = api.parse_overrides(shrink_set), log if api.is_rank_zero() else None
    if log:
        files.require_writable(log)
    added = resume if resume_args is None else api.split_arguments(resume_args)
    extent = api.Extent(joined, not no_finish, api.resume_arguments(added))

    def check() -> Report:
        found = api.find_script(script, module)
        command = api.ScriptCommand(found, args, config, shrink or bool(sizes), sizes)
        report = outputs.run_job(api.jobs.ScriptJob(command, options, launch_line, extent))
        if show_output:
            show(coloured(report.output))
        try:
            return outputs.delivered(replace(report, sources=(str(found.file), *report.sources)))
        finally:
            if log:
                files.write(log, report.output)

    if watch:
        watch_files(check, (script, config, *args, *launch_line.accelerate_flags), outputs)
    return EXIT_CODES[check().verdict]


@click.command(cls=AnyTargetCommand)
@any_target_flags
@size_flags
@fsdp_optional_flag
@run_flags
@output_flags
def plan(
    target: Target | ScriptTarget, workload: Workload | None, options: Options, outputs: Outputs
) -> int:
    """Show the units that FSDP builds, and what a step sends.

    It is a dry run of the full-size model on up to 65,536 ranks. It computes nothing and uses
    no device, so --steps, --backend and --device have no effect.
    The target is a Scenario, a transformers model or a script. All that follows SCRIPT is its own.
    """
    job = api.jobs.PlanJob(target, options, workload or outputs.recorded_workload)
    return EXIT_CODES[outputs.delivered(outputs.run_job(job)).verdict]


_unpadded_flag = click.option(
    "--unpadded", is_flag=True, help="No sequence is padded, so no mask is built."
)


@click.command(cls=AnyTargetCommand)
@any_target_flags
@size_flags
@click.option("--checkpointing", is_flag=True, help="Switch activation checkpointing on.")
@click.option("--forward-only", is_flag=True, help="One forward pass, in place of two steps.")
@click.option("--eval", is_flag=True, help="Leave the model in eval mode, as from_pretrained does.")
@_unpadded_flag
@click.option(
    "--load",
    type=click.Choice(get_args(Load)),
    default="auto",
    help="device: the whole model is put on each GPU first. meta: one unit at a time. "
    "By default device, meta with --config, and for a script what it does.",
)
@click.option("--limit", metavar="SIZE", help="Fail above this, as in 80GiB, and try remedies.")
@fsdp_optional_flag
@run_flags
@output_flags
def memory(
    target: Target | ScriptTarget,
    workload: Workload | None,
    limit: str | None,
    options: Options,
    outputs: Outputs,
    **workload_fields: Any,
) -> int:
    """Predict each rank's GPU memory, with no GPU.

    It is a dry run of the full-size model on up to 65,536 ranks: loading, wrapping and two
    steps. It uses no device, so --steps, --backend and --device have no effect.
    The target is a Scenario, a transformers model or a script. All that follows SCRIPT is its own.
    """
    workload = replace(workload or Workload(), **workload_fields)
    limit_bytes = None if limit is None else parse_size(limit)
    job = api.jobs.MemoryJob(target, options, workload, limit_bytes)
    return EXIT_CODES[outputs.delivered(outputs.run_job(job, log_progress=True)).verdict]


@click.command()
@model_flags
@size_flags
@_unpadded_flag
@click.option("--limit", metavar="SIZE", required=True, help="Each GPU's memory, as in 80GiB.")
@click.option("--gpus-per-node", type=int, metavar="N", help="8 by default.")
@click.option("--no-offload", is_flag=True, help="Rule out offloading to the CPU.")
@click.option("--out", type=click.Path(path_type=Path), help="Write the accelerate YAML.")
@run_flags
@report_flags
def fit(
    model: ModelTarget,
    workload: Workload | None,
    unpadded: bool,
    limit: str,
    gpus_per_node: int | None,
    no_offload: bool,
    out: Path | None,
    options: Options,
    outputs: Outputs,
) -> int:
    """Find the cheapest way to shard a model that fits in memory and passes.

    It chooses the units, resharding, hybrid groups, checkpointing and offloading for -n GPUs, and
    verifies its choice on a tiny model. It never changes the batch or the precision.
    --wrap and --fsdp narrow the search.
    """
    if not model.model:
        raise BadInput("There is no model to fit.", "give --model, as in --model llama.")
    if options.world_size is None:
        raise BadInput("The number of GPUs is missing.", "give it as -n, as in -n 8.")
    if out:
        outputs.reserve(out)
    workload = replace(workload or Workload(), unpadded=unpadded)
    job = api.jobs.FitJob(
        model, options, workload, parse_size(limit), gpus_per_node, not no_offload
    )
    report = outputs.run_job(job, log_progress=True)
    return EXIT_CODES[outputs.delivered(api.with_config_written(report, out)).verdict]


_WIDTH = 100
_PAGE_HEAD = """\
# Causes

A finding names a cause when a rule fits what was recorded. When none fits, `cause` is null and the
finding gives [the first wrong value](reports.md#the-first-wrong-value), and a fix only if one was
tried and passed. `shardcheck explain CAUSE` prints one entry of this page, and
`shardcheck explain --markdown` the page itself."""


@click.command()
@click.argument("cause", required=False)
@click.option("--markdown", is_flag=True, help="Print every cause, as a page.")
def explain(cause: str | None, markdown: bool) -> int:
    """Say what a cause means and how to fix it, or list the causes."""
    causes = dict(sorted(CAUSES.items()))
    if markdown:
        click.echo("\n\n".join([_PAGE_HEAD, *(f"## {_entry(each)}" for each in causes.values())]))
    elif cause is None:
        for each in causes.values():
            mistake = textwrap.shorten(each.mistake, _WIDTH - 24, placeholder="...")
            click.echo(f"{each.id:24}{mistake}")
    elif cause in causes:
        click.echo(_entry(causes[cause]))
    elif cause in get_args(CheckName):
        fix = "read the finding itself: one that is labelled with its check has no known cause."
        raise BadInput(f"{cause} is a check, and not a cause.", fix)
    else:
        guess = closest(cause, causes)
        fix = f"did you mean {guess}?" if guess else "`shardcheck explain` lists the causes."
        raise BadInput(f"{cause} is not a cause.", fix)
    return 0


def _entry(cause: Cause) -> str:
    paragraphs = cause.mistake, f"Evidence: {cause.evidence}", f"Fix: {cause.fix}"
    filled = (textwrap.fill(each, _WIDTH, break_on_hyphens=False) for each in paragraphs)
    return "\n\n".join([cause.id, *filled])
