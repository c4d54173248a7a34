"""What a caller can ask of the warm server. Each job is pickled, and its `run` is called there.

The caller imports this module too, so `run` imports whatever needs torch. `warm` names those
modules, for the server to import once for all later jobs.
"""

from dataclasses import dataclass, field
from functools import partial

from shardcheck.engine.targets import ModelTarget, ScriptTarget, Target
from shardcheck.launch.protocol import announce
from shardcheck.launch.torchrun import with_torchrun_world_size
from shardcheck.options import Options, Workload
from shardcheck.programs.script.extent import Extent
from shardcheck.programs.script.launch import LaunchLine
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.report.model import Report

_EXPERIMENTS = "shardcheck.engine.experiments"
_DRY_RUNS = "shardcheck.engine.planning", "shardcheck.plan.prediction"


@dataclass(frozen=True)
class VerifyJob:
    target: Target
    options: Options
    workload: Workload | None
    with_plan: bool
    """The report gets the plan at full size, in place of the one that was run."""

    @property
    def warm(self) -> tuple[str, ...]:
        return _EXPERIMENTS, *self.target.warm

    def run(self) -> Report:
        from shardcheck.engine.experiments import check_scenario

        options = with_torchrun_world_size(self.options)
        scenario = self.target.load(options)
        report = check_scenario(scenario, options)
        if not (self.with_plan or self.workload):
            return report
        from shardcheck.plan.planner import add_plan

        announce("planning at full size")
        return add_plan(report, scenario, options, self.workload)


@dataclass(frozen=True)
class ScriptJob:
    command: ScriptCommand
    options: Options
    line: LaunchLine = field(default_factory=LaunchLine)
    extent: Extent = field(default_factory=Extent)
    warm = ("shardcheck.engine.scripts",)

    def run(self) -> Report:
        from shardcheck.engine.scripts import check_script

        options = with_torchrun_world_size(self.options)
        return check_script(self.command, options, self.line, self.extent)


@dataclass(frozen=True)
class LauncherFlagsJob:
    launcher: str

    @property
    def warm(self) -> tuple[str, ...]:
        parser = ("accelerate.commands.launch",) if self.launcher == "accelerate" else ()
        return "shardcheck.engine.launchers", *parser

    def run(self) -> dict[str, bool]:
        from shardcheck.engine.launchers import flags_of

        return flags_of(self.launcher)


@dataclass(frozen=True)
class PlanJob:
    target: Target | ScriptTarget
    options: Options
    workload: Workload | None

    @property
    def warm(self) -> tuple[str, ...]:
        return *_DRY_RUNS, *self.target.warm

    def run(self) -> Report:
        from shardcheck.engine.planning import with_setup
        from shardcheck.plan.planner import plan_report

        report_on = partial(plan_report, options=self.options, with_memory=bool(self.workload))
        return with_setup(report_on, self.target, self.options, self.workload)


@dataclass(frozen=True)
class MemoryJob(PlanJob):
    workload: Workload
    limit_bytes: int | None

    def run(self) -> Report:
        from shardcheck.engine.planning import with_setup
        from shardcheck.plan.prediction import memory_report

        report_on = partial(memory_report, options=self.options, limit=self.limit_bytes)
        return with_setup(report_on, self.target, self.options, self.workload)


@dataclass(frozen=True)
class FitJob:
    target: ModelTarget
    options: Options
    workload: Workload
    limit_bytes: int
    gpus_per_node: int | None = None
    may_offload: bool = True
    warm = (_EXPERIMENTS, "shardcheck.engine.fitting")

    def run(self) -> Report:
        from shardcheck.engine.fitting import fit_report

        choices = self.limit_bytes, self.gpus_per_node, self.may_offload
        return fit_report(self.target, self.options, self.workload, *choices)


ReportJob = VerifyJob | ScriptJob | PlanJob | FitJob


class WarmUpJob:
    """Before it starts any job, the server imports the libraries that earlier ones have needed."""

    warm = ()

    def run(self) -> None: ...


class CountGpusJob:
    warm = ()

    def run(self) -> int:
        from shardcheck.launch.gpus import visible_gpus

        return len(visible_gpus().ids)


@dataclass(frozen=True)
class AgreeOnExitCodeJob:
    own: int
    warm = ()

    def run(self) -> int | None:
        from shardcheck.launch.cluster import agree_on_exit_code

        return agree_on_exit_code(self.own)
