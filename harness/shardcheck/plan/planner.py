"""The plan of a Scenario at full size. These functions run behind the warm server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardcheck.data.events import RankLog
from shardcheck.data.facts import Untied
from shardcheck.data.finding import Finding
from shardcheck.data.layout import Layout
from shardcheck.data.plan import DRY_RUN
from shardcheck.data.trace import Start, Trace
from shardcheck.judge import checks
from shardcheck.judge.causes import wrapping
from shardcheck.judge.evidence import Evidence, Expectations
from shardcheck.judge.folding import fold
from shardcheck.judge.phrases import subject
from shardcheck.options import Options, Workload
from shardcheck.plan.describe import plan_from
from shardcheck.plan.dry_run import DryRun, DryRunSetup, Failure, dry_run
from shardcheck.plan.workload import at_full_size
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario


def plan_report(scenario: Scenario, options: Options, workload: Workload | None) -> Report:
    """With a workload, the report also has the memory that it takes."""
    job = job_for(scenario, options, workload)
    return report_of(job, dry_run(job), options, with_memory=workload is not None)


def add_plan(
    report: Report, scenario: Scenario, options: Options, workload: Workload | None
) -> Report:
    """Gives the report of a real run the plan that `shardcheck plan` would show."""
    job = job_for(scenario, options, workload)
    run = dry_run(job)
    report = _with_results(report, job, run, with_memory=workload is not None)
    # The real run has the last word on whether the scenario works.
    return _with_gap(report, run.failure, is_doubt=workload is not None)


def job_for(scenario: Scenario, options: Options, workload: Workload | None) -> DryRunSetup:
    workload = workload or Workload(unpadded=True)
    full = at_full_size(scenario, workload)
    return DryRunSetup(full, options.world_size or full.world_size, workload, options.timeout)


def report_of(job: DryRunSetup, run: DryRun, options: Options, with_memory: bool) -> Report:
    title, origin = job.scenario.name or "scenario", job.scenario.origin
    report = Report(title, DRY_RUN, (), job.world_size, strict=options.strict)
    report = _with_results(origin.added_to(report) if origin else report, job, run, with_memory)
    if run.layout and report.plan:
        version = next((unit.settings.version for unit in run.layout.units), None)
        report = replace(report, fsdp_version=version, units=report.plan.unit_count)
        report = report.with_check(
            "sharded", sharding_findings(run.layout, run.ties, job.world_size)
        )
    if run.failure is None or report.checks.get("sharded") == "fail":
        return report
    if run.failure.is_genuine:
        return report.with_check("completes", [_crash(run.failure)])
    # Of a plan, only the collectives can depend on values.
    is_doubt = with_memory or not (run.failure.needs_values and run.layout)
    report = _with_gap(report, run.failure, is_doubt)
    return replace(report, output=run.failure.traceback) if is_doubt else report


def _with_results(report: Report, job: DryRunSetup, run: DryRun, with_memory: bool) -> Report:
    layout = run.layout
    plan = plan_from(layout, job.world_size, run.collectives, run.wrapped) if layout else None
    notes = filter(None, [run.batch if with_memory else None, *run.assumptions.values()])
    memory = run.memory if with_memory else None
    return replace(report, plan=plan, memory=memory, notes=(*report.notes, *notes))


def _with_gap(report: Report, failure: Failure | None, is_doubt: bool) -> Report:
    if failure is None:
        return report
    text = f"The dry run at full size stopped{failure.where}: {failure.error}"
    if is_doubt:
        return replace(report, doubts=(*report.doubts, text))
    return replace(report, notes=(*report.notes, f"No collectives were recorded. {text}"))


def _crash(failure: Failure) -> Finding:
    return Finding(
        "completes",
        "error",
        f"The scenario crashed{failure.where}\n{failure.error}",
        "run `shardcheck verify` on it, which looks for the cause on real ranks.",
        location=failure.location,
        traceback=failure.traceback,
    )


_SEEN_IN_A_LAYOUT = (wrapping.not_sharded, wrapping.broken_tie, wrapping.single_unit)


def sharding_findings(
    layout: Layout, ties: Sequence[tuple[str, ...]], world_size: int
) -> list[Finding]:
    """Asks the judge, so that `plan` and `verify` agree. `ties` are those before wrapping."""
    broken = [names for names in ties if len(layout.parameters.keys() & names) > 1]
    log = RankLog([Start(layout, {}, {}, 0), *(Untied(names, None, False) for names in broken)])
    evidence = Evidence(Trace([log] * world_size), Trace([RankLog()]), Expectations(steps=0))
    diagnoses = [(cause, each) for cause in _SEEN_IN_A_LAYOUT for each in cause.rule(evidence)]
    return [*fold(diagnoses, list(checks.sharded(evidence))), *_loose_parameters(layout, broken)]


def _loose_parameters(layout: Layout, broken_ties: Sequence[tuple[str, ...]]) -> Iterator[Finding]:
    """Only a warning, since the program may average their gradients by hand."""
    reported = {name for names in broken_ties for name in names}
    parameters = (each for each in layout.parameters.values() if each.name not in reported)
    loose = tuple(each.name for each in parameters if each.trainable and not each.unit)
    if loose and layout.units:
        message = (
            f"{subject(loose, 'belongs', 'belong')} to no FSDP unit\n"
            "FSDP does not average such a gradient; `shardcheck verify` shows if the ranks drift."
        )
        fix = "wrap the root after its layers, and ignore only frozen parameters."
        yield Finding("sharded", "warning", message, fix, wrapping.unsynced_parameter.id, loose)
