"""`shardcheck verify`"""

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
def verify(target: Target, workload: Workload | None, options: Options, outputs: Outputs) -> int:
    """Train a tiny model with FSDP and without, and compare.

    The target is a Scenario in a Python file, or a transformers model.
    """
    job = api.jobs.VerifyJob(
        target, options, workload or outputs.recorded_workload, outputs.needs_plan
    )
    with progress() as show:
        report = api.check(job, outputs.gate, show)
    return outputs.deliver(report)
