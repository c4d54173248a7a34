"""Turns a dry run into the report of `shardcheck plan`. It runs in a fork of the warm server."""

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
from shardcheck.plan.dry_run import dry_run
from shardcheck.plan.rank import DryRun, DryRunFailure, DryRunSetup
from shardcheck.plan.workload import at_full_size
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario

_LAYOUT_CAUSES = (wrapping.not_sharded, wrapping.broken_tie, wrapping.single_unit)
"""The causes whose rules need only a layout, and so can judge a dry run."""


def plan_report(setup: DryRunSetup, options: Options, with_memory: bool) -> Report:
    return report_of(setup, dry_run(setup), options, with_memory)


def add_plan(
    report: Report, scenario: Scenario, options: Options, workload: Workload | None
) -> Report:
    """Gives the report of a real run the plan that `shardcheck plan` would show."""
    setup = setup_for(scenario, options, workload)
    run = dry_run(setup)
    report = _with_results(report, setup, run, with_memory=workload is not None)
    # The real run decides whether the scenario works, so a failed dry run is never a finding.
    if run.failure:
        return _with_failure(report, run.failure, is_doubt=workload is not None)
    return report


def setup_for(scenario: Scenario, options: Options, workload: Workload | None) -> DryRunSetup:
    workload = workload or Workload(unpadded=True)
    full = at_full_size(scenario, workload, options.plain_plan)
    return DryRunSetup(full, options.world_size or full.world_size, workload, options.timeout)


def report_of(setup: DryRunSetup, run: DryRun, options: Options, with_memory: bool) -> Report:
    """The report of a dry run by itself, with the checks that a dry run can make."""
    program = setup.program
    report = Report("scenario", DRY_RUN, (), setup.world_size, strict=options.strict)
    if isinstance(program, Scenario):
        report = replace(report, title=program.name or report.title)
        report = program.origin.added_to(report) if program.origin else report
    else:
        report = replace(report, title=program.command.script.name).with_notes(*run.notes)
    report = _with_results(report, setup, run, with_memory)
    if run.layout and report.plan:
        version = next((unit.settings.version for unit in run.layout.units), None)
        report = replace(report, fsdp_version=version, units=report.plan.unit_count)
        report = report.with_parallelism(run.parallelism)
        findings = _sharding_findings(run.layout, run.ties, setup.world_size, options.fsdp_optional)
        report = report.with_check("sharded", findings)
    if run.failure is None or report.checks.get("sharded") == "fail":
        return report
    if run.failure.is_genuine:
        return report.with_check("completes", [_crash(run.failure)])
    # If the run only lacked tensor values, its units are still right: just collectives are missing.
    is_doubt = with_memory or not (run.failure.needs_values and run.layout)
    report = _with_failure(report, run.failure, is_doubt)
    if not is_doubt:
        return report
    if isinstance(program, Scenario):
        return replace(report, output=run.failure.traceback)
    return replace(report, output=run.output, traceback=run.failure.traceback).with_notes(
        "A dry run has no weights and no other ranks. `shardcheck run --shrink` has real ranks, "
        "and shows whether the script stops there too."
    )


def _with_results(report: Report, setup: DryRunSetup, run: DryRun, with_memory: bool) -> Report:
    plan = None
    if run.layout:
        recomputed = run.checkpointing.checkpointed
        plan = plan_from(run.layout, setup.world_size, run.collectives, run.wrapped, recomputed)
        plan = replace(plan, parallelism=run.parallelism)
    notes = [run.batch] if with_memory and run.batch else []
    notes += run.assumptions.values()
    memory = run.memory if with_memory else None
    return replace(report, plan=plan, memory=memory).with_notes(*notes)


def _with_failure(report: Report, failure: DryRunFailure, is_doubt: bool) -> Report:
    """Says that the dry run stopped: in a doubt, which prevents a pass, or else in a note."""
    text = f"The dry run at full size stopped{failure.where}: {failure.error}"
    if is_doubt:
        return replace(report, doubts=(*report.doubts, text))
    return report.with_notes(f"No collectives were recorded. {text}")


def _crash(failure: DryRunFailure) -> Finding:
    return Finding(
        "completes",
        "error",
        f"The scenario crashed{failure.where}\n{failure.error}",
        "run `shardcheck verify` on it, which looks for the cause on real ranks.",
        location=failure.location,
        traceback=failure.traceback,
    )


def _sharding_findings(
    layout: Layout, ties: Sequence[tuple[str, ...]], world_size: int, fsdp_optional: bool
) -> list[Finding]:
    """Runs the judge's rules on a trace that holds only the layout, so `plan` and `verify` agree.

    `ties` has the FQNs of each tied parameter before the model was wrapped.
    """
    broken = [names for names in ties if len(layout.parameters.keys() & names) > 1]
    log = RankLog([Start(layout, {}, {}), *(Untied(names, None, False) for names in broken)])
    expected = Expectations(steps=0, fsdp_optional=fsdp_optional)
    evidence = Evidence(Trace([log] * world_size), Trace([RankLog()]), expected)
    diagnoses = []
    for cause in _LAYOUT_CAUSES:
        diagnoses += [(cause, diagnosis) for diagnosis in cause.rule(evidence)]
    findings = fold(diagnoses, list(checks.sharded(evidence)))
    return [*findings, *_parameters_in_no_unit(layout, broken)]


def _parameters_in_no_unit(layout: Layout, broken: list[tuple[str, ...]]) -> Iterator[Finding]:
    """Warns of trainable parameters in no unit, other than those of the `broken` ties.

    It is not an error, since the program may all-reduce their gradients by hand.
    """
    reported = set().union(*broken)
    parameters = (each for each in layout.parameters.values() if each.name not in reported)
    loose = tuple(each.name for each in parameters if each.trainable and not each.unit)
    if loose and layout.units:
        message = (
            f"{subject(loose, 'belongs', 'belong')} to no FSDP unit\n"
            "FSDP does not average such a gradient; `shardcheck verify` shows if the ranks drift."
        )
        fix = "wrap the root after its layers, and ignore only frozen parameters."
        yield Finding("sharded", "warning", message, fix, wrapping.unsynced_parameter.id, loose)
