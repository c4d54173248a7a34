"""A report for the terminal, and for a failed assertion."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from shardcheck.data.finding import Finding
from shardcheck.data.plan import DRY_RUN
from shardcheck.report import summary
from shardcheck.report.columns import aligned
from shardcheck.report.fit import fit_lines
from shardcheck.report.memory import memory_lines
from shardcheck.report.model import Report
from shardcheck.report.plan import plan_lines

_WIDTH = 100
_INDENT = " " * 6
_STYLES = {"pass": "green", "fail": "red", "inconclusive": "yellow", "skipped": "dim"}
_MOST_LOSSES = 8
_CHECKS_IN_A_ROW = 3
_OUTPUT_LINES = 15


def render(report: Report) -> Text:
    """The verdict comes last, so that it is on the screen when the command ends."""
    plan = report.plan if report.backend == DRY_RUN else None
    sections = [
        [Text.assemble((report.title, "bold"), f": {summary.printable(summary.setup(report))}")],
        list(plan_lines(plan, report.plan_changes)) if plan else [],
        list(memory_lines(report.memory)) if report.memory else [],
        list(fit_lines(report.fit)) if report.fit else [],
        _losses(report),
        _checks(report),
        [Text("\n").join(_labelled("note", "dim", note)) for note in report.notes],
        _output(report),
        *(list(_finding(finding)) for finding in summary.errors_first(report.findings)),
        *(list(_labelled("DOUBT", "bold yellow", doubt)) for doubt in report.doubts),
        list(_traceback(report.traceback)),
        [_verdict(report)],
    ]
    return Text("\n\n").join(Text("\n").join(lines) for lines in sections if lines)


def _losses(report: Report) -> list[Text]:
    """A table of the losses at a few evenly spaced steps."""
    count = max(len(report.fsdp_loss), len(report.reference_loss))
    shown = min(count, _MOST_LOSSES)
    steps = [round(index * (count - 1) / max(1, shown - 1)) for index in range(shown)]
    label = "FSDP loss" if report.fsdp_version or report.reference_loss else "loss"
    rows = [
        [Text("step", "dim"), *(Text(str(step + 1), "dim") for step in steps)],
        [Text(label), *(_loss(report.fsdp_loss, step) for step in steps)],
    ]
    if report.reference_loss:
        rows.append([Text("reference"), *(_loss(report.reference_loss, step) for step in steps)])
    meaning = [Text(report.loss_meaning, "dim")] if report.loss_meaning else []
    return [*aligned(rows, right=range(1, shown + 1)), *meaning] if count else []


def _loss(curve: Sequence[float | None], step: int) -> Text:
    if step >= len(curve):
        return Text("-", "dim")
    return Text("nan", "red") if (loss := curve[step]) is None else Text(f"{loss:#.5g}")


def _checks(report: Report) -> list[Text]:
    cells = [
        Text.assemble((outcome[:4], _STYLES[outcome]), f" {name}")
        for name, outcome in report.checks.items()
    ]
    cells += [Text()] * (-len(cells) % _CHECKS_IN_A_ROW)  # Fills the last row.
    rows = [cells[at : at + _CHECKS_IN_A_ROW] for at in range(0, len(cells), _CHECKS_IN_A_ROW)]
    return list(aligned(rows))


def _finding(finding: Finding) -> Iterator[Text]:
    label, style = ("FAIL", "bold red") if finding.severity == "error" else ("WARN", "bold yellow")
    headline = summary.printable(finding.headline)
    tag = finding.cause or finding.check
    gap = " " * max(3, _WIDTH - len(_INDENT) - len(headline) - len(tag))
    yield Text.assemble((label.ljust(len(_INDENT)), style), (headline, "bold"), gap, (tag, "cyan"))
    for line in finding.explanation:
        yield from _wrapped(line)
    if finding.location and str(finding.location) not in finding.message:
        yield Text(f"{_INDENT}See {summary.printable(str(finding.location))}.")
    for symptom in finding.symptoms:
        yield from _wrapped(f"- {symptom}", "dim")
    yield from _traceback(finding.traceback or "")
    if finding.fix:  # It is not wrapped, since it may hold a command that the user will copy.
        yield Text.assemble(_INDENT, ("Fix: ", "bold"), summary.printable(finding.fix))


def _traceback(text: str) -> Iterator[Text]:
    return (Text(_INDENT + summary.printable(line), "dim") for line in text.splitlines())


def _output(report: Report) -> list[Text]:
    lines = [] if report.ok else report.output.splitlines()[-_OUTPUT_LINES:]
    shown = [Text(f"{_INDENT}{summary.printable(line[: _WIDTH * 4])}", "dim") for line in lines]
    return [Text("The last output:"), *shown] if shown else []


def _verdict(report: Report) -> Text:
    label = (report.verdict.upper(), f"bold {_STYLES[report.verdict]}")
    if report.ok:
        news, words, left_out = f"{summary.headline(report)}.".partition(summary.NOT_CHECKED)
        return Text("\n").join(_labelled(*label, f"{news}\n{words}{left_out}"))
    if report.verdict == "inconclusive":
        return Text.assemble(label, "  Nothing failed, and nothing was proved.")
    errors = [each for each in report.findings if each.severity == "error"]
    cause = next((each.cause for each in errors or report.findings if each.cause), None)
    hint = f" For more: shardcheck explain {cause}" if cause else ""
    failed = [name for name, outcome in report.checks.items() if outcome == "fail"]
    reason = f"Failed {', '.join(failed)}." if failed else "Warnings fail a strict check."
    return Text.assemble(label, f"  {reason}", (hint, "dim"))


def _labelled(label: str, style: str, text: str) -> Iterator[Text]:
    """`text`, wrapped and indented, with the label in the indent of its first line."""
    lines = [line for part in text.splitlines() for line in _wrapped(part)]
    yield Text.assemble((label.ljust(len(_INDENT)), style), lines[0][len(_INDENT) :])
    yield from lines[1:]


def _wrapped(text: str, style: str = "") -> Iterator[Text]:
    lines = textwrap.wrap(
        summary.printable(text),
        _WIDTH - len(_INDENT),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return (Text(_INDENT + line, style) for line in lines)
