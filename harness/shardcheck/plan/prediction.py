"""Turns a dry run into the report of `shardcheck memory`. It runs in a fork of the warm server."""

from collections.abc import Iterator
from dataclasses import replace

from shardcheck.data.finding import Finding
from shardcheck.data.memory import PARTS, Memory, Moment
from shardcheck.data.quantities import format_apart, format_bytes
from shardcheck.errors import BadInput
from shardcheck.judge.causes.checkpointing import checkpointing_inactive
from shardcheck.judge.causes.static import LOADED_WHOLE, OVER_LIMIT
from shardcheck.options import Options
from shardcheck.plan.dry_run import dry_run
from shardcheck.plan.planner import report_of
from shardcheck.plan.rank import DryRun, DryRunSetup
from shardcheck.plan.remedies import try_remedies
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario

_MEMORY_CHECK = "memory"
_IN_EVAL_MODE = "Checkpointing is switched on, but the model is in eval mode, where it is skipped."
_NOTABLE_LOAD = 2**30
"""From this many bytes, the report notes that the unsharded model is loaded on each GPU."""


def memory_report(setup: DryRunSetup, options: Options, limit: int | None) -> Report:
    run = dry_run(setup)
    require_known_shapes(setup, run)
    if run.checkpointing.suspects:
        # Eval mode is to blame only if these modules do checkpoint in train mode.
        in_train_mode = dry_run(replace(setup, train_mode=True, label="trying train mode"))
        run.inactive = run.checkpointing.inactive(in_train_mode.checkpointing)
    report = report_of(setup, run, options, with_memory=True)
    report = replace(report, plan=report.plan and replace(report.plan, candidates=()))
    if run.memory is None:
        return report.with_skipped(_MEMORY_CHECK)
    memory = replace(run.memory, limit_bytes=limit)
    if limit is not None and memory.needed_bytes > limit:
        memory = replace(memory, remedies=try_remedies(setup, run, limit))
    report = replace(report, memory=memory).with_notes(*_notes(run))
    if doubt := _lacks_optimizer_state(setup, run):
        report = replace(report, doubts=(*report.doubts, doubt))
    report = report.with_check(_MEMORY_CHECK, _findings(run, memory))
    return report.with_skipped(_MEMORY_CHECK) if limit is None else report


def require_known_shapes(setup: DryRunSetup, run: DryRun) -> None:
    if run.failure and run.failure.needs_values:
        raise BadInput(
            f"This model's memory depends on its data{run.failure.where}: {run.failure.error}.",
            "give that tensor a fixed shape in a Scenario, such as that of its worst case."
            if isinstance(setup.program, Scenario)
            else "skip that line for the prediction, or give its result a fixed shape.",
        )


def _lacks_optimizer_state(setup: DryRunSetup, run: DryRun) -> str | None:
    if isinstance(setup.program, Scenario):
        is_whole = setup.workload.forward_only or run.optimizer_steps
        return None if is_whole else "No optimizer took a step, so the peak lacks its state."
    if run.steps == 1:
        return "The script ended after one step. Later ones also hold the optimizer's state."
    return None


def _notes(run: DryRun) -> Iterator[str]:
    if not run.steps:
        yield "The script ended without a training step, so no optimizer state is counted."
    if run.loaded_bytes >= _NOTABLE_LOAD:
        yield (
            f"The whole {run.loaded_precision} model, {format_bytes(run.loaded_bytes)}, is loaded "
            'on each GPU before it is sharded, as by .to("cuda") or device_map="cuda". '
            "Loading on the meta device or the host avoids that; see --load meta."
        )


def _findings(run: DryRun, memory: Memory) -> Iterator[Finding]:
    limit = memory.limit_bytes or memory.needed_bytes
    inactive = checkpointing_inactive.id
    if memory.running.total > limit and run.inactive:
        message = f"{_excess(memory.running, limit)}\n{_IN_EVAL_MODE}"
        yield Finding(_MEMORY_CHECK, "error", message, _fix(memory), inactive, run.inactive)
    elif memory.running.total > limit:
        message = _excess(memory.running, limit)
        yield Finding(_MEMORY_CHECK, "error", message, _fix(memory), OVER_LIMIT.id)
    elif run.inactive:
        message = f"Nothing is recomputed\n{_IN_EVAL_MODE}"
        fix = "call model.train(); from_pretrained returns a model in eval mode."
        yield Finding(_MEMORY_CHECK, "warning", message, fix, inactive, run.inactive)
    # Beside a step that is over the limit, loading is reported only if it has a cause of its own.
    if memory.loading.total > limit and (run.loaded_bytes or memory.running.total <= limit):
        cause = LOADED_WHOLE if run.loaded_bytes else OVER_LIMIT
        message = _excess(memory.loading, limit)
        yield Finding(_MEMORY_CHECK, "error", message, _fix(memory), cause.id)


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
