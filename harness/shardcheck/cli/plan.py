"""`shardcheck plan`"""

import click

from shardcheck import api
from shardcheck.api import Target
from shardcheck.cli.flags import output_flags, run_flags, size_flags, target_flags
from shardcheck.cli.output import Outputs, progress
from shardcheck.options import Options, Workload


@click.command()
@target_flags
@size_flags
@run_flags
@output_flags
def plan(target: Target, workload: Workload | None, options: Options, outputs: Outputs) -> int:
    """Show the units that FSDP builds, and what a step sends.

    It is a dry run of the full-size model on any number of ranks. It computes nothing and uses
    no device, so --steps, --backend and --device have no effect.
    """
    job = api.jobs.PlanJob(target, options, workload or outputs.recorded_workload)
    with progress() as show:
        report = api.check(job, outputs.gate, show)
    return outputs.deliver(report)
