"""The report of `shardcheck memory`. It is made behind the warm server."""

from collections.abc import Iterator
from dataclasses import replace

from shardcheck.data.finding import Finding
from shardcheck.data.memory import PARTS, Memory, Moment
from shardcheck.data.quantities import format_apart, format_bytes
from shardcheck.errors import BadInput
from shardcheck.options import Options, Workload
from shardcheck.plan.dry_run import DryRun, dry_run
from shardcheck.plan.planner import job_for, report_of
from shardcheck.plan.remedies import try_remedies
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario

CHECK = "memory"

_IN_EVAL_MODE = "Checkpointing is switched on, but the model is in eval mode, where it is skipped."
_NOTABLE_LOAD = 2**30


def memory_report(
    scenario: Scenario, options: Options, workload: Workload, limit: int | None
) -> Report:
    job = job_for(scenario, options, workload)
    run = dry_run(job)
    if run.failure and run.failure.needs_values:
        raise BadInput(
            f"This model's memory depends on its data{run.failure.where}: {run.failure.error}.",
            "give that tensor a fixed shape in a Scenario, such as that of its worst case.",
        )
    if run.checkpointing.suspects:
        in_train_mode = dry_run(replace(job, train_mode=True, label="trying train mode"))
        run.inactive = run.checkpointing.inactive(in_train_mode.checkpointing)
    report = report_of(job, run, options, with_memory=True)
    report = replace(report, plan=report.plan and replace(report.plan, candidates=()))
    if run.memory is None:
        return _unchecked(report)
    memory = replace(run.memory, limit_bytes=limit)
    if limit is not None and memory.needed_bytes > limit:
        memory = replace(memory, remedies=try_remedies(job, run, limit))
    report = replace(report, memory=memory, notes=(*report.notes, *_notes(run)))
    if not (workload.forward_only or run.optimizer_steps):
        doubt = "No optimizer took a step, so the peak lacks its state."
        report = replace(report, doubts=(*report.doubts, doubt))
    report = report.with_check(CHECK, _findings(run, memory))
    return _unchecked(report) if limit is None else report


def _unchecked(report: Report) -> Report:
    return replace(report, checks={**report.checks, CHECK: "skipped"})


def _notes(run: DryRun) -> Iterator[str]:
    if run.loaded_bytes >= _NOTABLE_LOAD:
        yield (
            f"The whole {run.loaded_precision} model, {format_bytes(run.loaded_bytes)}, is loaded "
            'on each GPU before it is sharded, as by .to("cuda") or device_map="cuda". '
            "Loading on the meta device or the host avoids that; see --load meta."
        )


def _findings(run: DryRun, memory: Memory) -> Iterator[Finding]:
    limit = memory.limit_bytes or memory.needed_bytes
    if memory.running.total > limit and run.inactive:
        message = f"{_excess(memory.running, limit)}\n{_IN_EVAL_MODE}"
        yield Finding(CHECK, "error", message, _fix(memory), "checkpointing-inactive", run.inactive)
    elif memory.running.total > limit:
        yield Finding(CHECK, "error", _excess(memory.running, limit), _fix(memory), "over-limit")
    elif run.inactive:
        message = f"Nothing is recomputed\n{_IN_EVAL_MODE}"
        fix = "call model.train(); from_pretrained returns a model in eval mode."
        yield Finding(CHECK, "warning", message, fix, "checkpointing-inactive", run.inactive)
    if memory.loading.total > limit and (run.loaded_bytes or memory.running.total <= limit):
        cause = "loaded-whole" if run.loaded_bytes else "over-limit"
        yield Finding(CHECK, "error", _excess(memory.loading, limit), _fix(memory), cause)


def _excess(peak: Moment, limit: int) -> str:
    part = max(peak.parts, key=lambda part: peak.parts[part])
    needed, allowed = format_apart(peak.total, limit)
    return (
        f"{'A step' if peak.step else 'Loading'} takes {needed} per rank, "
        f"over the limit of {allowed}\n"
        f"The peak falls {peak.where}; {format_bytes(peak.parts[part])} of it is {PARTS[part]}."
    )


def _fix(memory: Memory) -> str:
    fitting = [f"{each.change} ({each.outcome})" for each in memory.remedies if each.fits]
    if not fitting:
        return "shorten the sequences or the batch, or offload: no remedy that was tried fits."
    return f"{'; or '.join(fitting)}."
