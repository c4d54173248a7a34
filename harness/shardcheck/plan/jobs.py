"""What `plan` and `memory` ask of the warm server."""

from shardcheck.options import Options
from shardcheck.plan.planner import plan_report
from shardcheck.plan.prediction import memory_report
from shardcheck.report.memory import Workload
from shardcheck.report.model import Report
from shardcheck.targets import Target, load_target


def plan(target: Target, options: Options, workload: Workload | None) -> Report:
    return plan_report(load_target(target, options), options, workload)


def memory(target: Target, options: Options, workload: Workload, limit: int | None) -> Report:
    return memory_report(load_target(target, options), options, workload, limit)
