"""What `verify` asks of the warm server."""

from shardcheck.engine import check_scenario
from shardcheck.launch.progress import announce
from shardcheck.launch.torchrun import on_its_ranks
from shardcheck.options import Options
from shardcheck.report.memory import Workload
from shardcheck.report.model import Report
from shardcheck.targets import Target, load_target


def verify(target: Target, options: Options, plans: bool, workload: Workload | None) -> Report:
    """With `plans`, the report has the plan at full size in place of the one that was run."""
    options = on_its_ranks(options)
    scenario = load_target(target, options)
    report = check_scenario(scenario, options)
    if not (plans or workload):
        return report
    from shardcheck.plan.planner import add_plan  # Fake tensors take a while to import.

    announce("planning at full size")
    return add_plan(report, scenario, options, workload)
