"""`shardcheck memory`"""

from dataclasses import replace
from typing import Any, get_args

import click

from shardcheck import api
from shardcheck.api import Target
from shardcheck.cli.flags import output_flags, run_flags, size_flags, target_flags
from shardcheck.cli.output import Outputs, progress
from shardcheck.data.quantities import parse_size
from shardcheck.options import Load, Options, Workload


@click.command()
@target_flags
@size_flags
@click.option("--checkpointing", is_flag=True, help="Switch activation checkpointing on.")
@click.option("--forward-only", is_flag=True, help="One forward pass, in place of two steps.")
@click.option("--eval", is_flag=True, help="Leave the model in eval mode, as from_pretrained does.")
@click.option("--unpadded", is_flag=True, help="No sequence is padded, so no mask is built.")
@click.option(
    "--load",
    type=click.Choice(get_args(Load)),
    default="auto",
    help="device: the whole model is put on each GPU first. meta: one unit at a time. "
    "By default device, and meta with --config.",
)
@click.option("--limit", metavar="SIZE", help="Fail above this, as in 80GiB, and try remedies.")
@run_flags
@output_flags
def memory(
    target: Target,
    workload: Workload | None,
    limit: str | None,
    options: Options,
    outputs: Outputs,
    **conditions: Any,
) -> int:
    """Predict each rank's GPU memory, with no GPU.

    It is a dry run of the full-size model on any number of ranks: loading, wrapping and two
    steps. It uses no device, so --steps, --backend and --device have no effect.
    """
    workload = replace(workload or Workload(), **conditions)
    job = api.jobs.MemoryJob(
        target, options, workload, None if limit is None else parse_size(limit)
    )
    with progress(in_logs=True) as show:
        report = api.check(job, outputs.gate, show)
    return outputs.deliver(report)
