"""Reports as GitHub-flavoured Markdown, for a job summary or a comment."""

import html
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from shardcheck.data.finding import Finding
from shardcheck.data.fit import Fit
from shardcheck.data.memory import NOT_COUNTED, PARTS, Memory
from shardcheck.data.plan import Plan, PlanChange
from shardcheck.data.quantities import counted, format_bytes, format_count
from shardcheck.report import fit as fits
from shardcheck.report import summary
from shardcheck.report.model import Report

# GitHub drops a step's whole summary if it is over 1 MiB.
_BUDGET_BYTES = 1_000_000
_MOST_NAMES = 12
_MOST_LOSSES = 20
_ICONS = {"pass": "✅", "fail": "❌", "error": "❌", "warning": "⚠️", "inconclusive": "❔"}

_MARKUP = re.compile(
    r"""[\\`*\[\]|~$\#]
      | (?<![^\W_])_ | _(?![^\W_])      # inside a word, an underscore is not emphasis
      | :(?=//|[\w+-]+:) | (?<=www)\.   # bare links and emoji
      | ^[-+=]                          # the start of a list or a rule
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NUMBERED_ITEM = re.compile(r"^(\d+)(?=[.)](?:\s|$))")
_SAFE_IN_BACKTICKS = re.compile(r"[^`|<>&\n]+")

Blocks = Iterator[str]
"""Paragraphs, tables and lists. Empty ones are dropped, and the rest joined by blank lines."""


def to_markdown(reports: Sequence[Report], allowed: Sequence[Report] = ()) -> str:
    """`allowed` are the reports that did not pass although their pytest tests did."""
    alone = len(reports) == 1 and not allowed
    blocks = _report(reports[0], "##") if alone else _many(reports, allowed)
    document = "\n\n".join(filter(None, blocks)) + "\n"
    if len(encoded := document.encode()) <= _BUDGET_BYTES:
        return document
    kept = encoded[:_BUDGET_BYTES].decode(errors="ignore").rpartition("\n")[0]
    return f"> This summary is cut short. The HTML report is whole.\n\n{kept}\n"


def _many(reports: Sequence[Report], allowed: Sequence[Report]) -> Blocks:
    yield f"## shardcheck: {summary.tally(reports, allowed)}"
    ordered = summary.worst_first(reports)
    yield _overview(ordered)
    for report in ordered:
        if report.findings or report.doubts or report.plan_changes:
            yield from _report(report, "###")
    if allowed:
        yield from _folded("Allowed to fail: their tests passed", _overview(allowed))


def _overview(reports: Sequence[Report]) -> str:
    rows = (
        (_verdict(each), _code(each.title), _text(summary.headline(each)), _setup(each))
        for each in reports
    )
    return _table(("Verdict", "Run", "Why", "Set-up"), rows)


def _report(report: Report, heading: str) -> Blocks:
    yield f"{heading} {_verdict(report)}: {_code(report.title)}"
    yield ". ".join(filter(None, [_setup(report), summary.good_news(report)])) + "."
    for finding in summary.errors_first(report.findings):
        yield from _finding(finding)
    yield _bullets(f"{_ICONS['inconclusive']} {_text(doubt)}" for doubt in report.doubts)
    yield from _folded("Traceback", preformatted(report.traceback))
    yield " · ".join(
        f"{_ICONS.get(outcome, 'skipped:')} {_code(check)}"
        for check, outcome in report.checks.items()
    )
    if report.fsdp_loss or report.reference_loss:
        yield from _folded("Loss", f"{_losses(report)}\n\n{_text(report.loss_meaning)}".rstrip())
    if report.fit:
        yield f"{heading}# Fit: {fits.title(report.fit)}"
        yield from _fit(report.fit)
    if report.plan:
        yield f"{heading}# {summary.plan_title(report)}"
        yield from _plan(report.plan, report.plan_changes)
    if report.memory:
        yield f"{heading}# Memory"
        yield from _memory(report.memory)
    yield from _folded("Notes", _bullets(map(_text, report.notes)))
    if not report.ok:
        yield from _folded("Output", preformatted(report.output))


def _verdict(report: Report) -> str:
    return f"{_ICONS[report.verdict]} {report.verdict.upper()}"


def _setup(report: Report) -> str:
    return _text(summary.setup(report))


def _finding(finding: Finding) -> Blocks:
    label = _code(finding.cause or finding.check)
    yield f"{_ICONS[finding.severity]} **{_text(finding.headline)}** {label}"
    details = (*finding.explanation, *finding.symptoms, summary.place(finding))
    yield _bullets([*map(_text, details), _names(finding.parameters)])
    if finding.fix:
        yield f"**Fix:** {_text(finding.fix)}"
    yield from _folded("Traceback", preformatted(finding.traceback or ""))


def _losses(report: Report) -> str:
    curves = {summary.run_name(report): report.fsdp_loss}
    if report.reference_loss:
        curves["Reference"] = report.reference_loss
    count = max(map(len, curves.values()))
    shown = sorted({*range(0, count, math.ceil(count / _MOST_LOSSES)), count - 1})
    rows = ((str(step + 1), *(_loss(curve, step) for curve in curves.values())) for step in shown)
    return _table(("Step", *curves), rows)


def _loss(curve: Sequence[float | None], step: int) -> str:
    if step >= len(curve):
        return ""
    return "not finite" if curve[step] is None else f"{curve[step]:.6g}"


def _plan(plan: Plan, changes: Sequence[PlanChange]) -> Blocks:
    facts = summary.plan_facts(plan)
    yield " · ".join(f"{_text(name)} **{_text(value)}**" for name, value in facts.items())
    marks = {change.unit: f" **{change.kind}**" for change in changes}
    rows = (
        (
            "&emsp;" * group.depth + _code(group.name) + marks.get(group.name, ""),
            _text(group.kind),
            f"{group.count:,}",
            format_count(group.parameters),
            _text(group.strategy),
            _text(group.precision),
        )
        for group in plan.units
    )
    yield _table(("Unit", "Class", "Count", "Parameters each", "Strategy", "Precision"), rows)
    special = summary.special_parameters(plan)
    yield _bullets(f"{label}: {_names(names)}" for label, names in special.items())
    candidates = (
        (_code(each.kind), f"{each.units:,}", format_count(each.largest), each.remarks)
        for each in plan.candidates
    )
    yield from _folded("Which class to wrap", _table(("Class", "Units", "Largest", ""), candidates))


def _memory(memory: Memory) -> Blocks:
    yield f"**{format_bytes(memory.peak_bytes)}** {_text(summary.memory_in_words(memory))}"
    sizes = memory.running.parts.items()
    parts = ((PARTS[part], format_bytes(size)) for part, size in sizes if size)
    yield _table(("At the peak of a step", "Size"), parts)
    remedies = (
        (_text(each.change), each.outcome, "yes" if each.fits else "no") for each in memory.remedies
    )
    yield _table(("Remedy", "Peak", "Fits"), remedies)
    yield f"Not counted: {', '.join(NOT_COUNTED)}."


def _fit(fit: Fit) -> Blocks:
    rows = (
        [
            f"**{_text(cell)}**" if option is fit.chosen else _text(cell)
            for cell in fits.cells(option)
        ]
        for option in fit.options
    )
    if fit.options:
        yield _table([heading.capitalize() for heading in fits.HEADINGS], rows)
        yield _bullets(map(_text, fits.footnotes(fit)))
    if fit.chosen:
        yield from (
            f"**For accelerate** ({_text(fits.config_title(fit))})",
            preformatted(fit.config),
        )
        yield from ("**With `fully_shard`**", preformatted(fit.code))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if lines[2:] else ""


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items if item)


def _folded(label: str, block: str) -> Blocks:
    """A section that is collapsed until the reader opens it."""
    if block:
        yield from (f"<details><summary>{label}</summary>", block, "</details>")


def _names(names: Sequence[str]) -> str:
    hidden = len(names) - _MOST_NAMES
    more = f" and {counted(hidden, 'other')}" if hidden > 0 else ""
    return ", ".join(map(_code, names[:_MOST_NAMES])) + more


def _text(text: str) -> str:
    """One line that renders as `text`, with its `quoted` parts as code."""
    pieces = enumerate(summary.quoted_pieces(" ".join(text.split())))
    return "".join(_code(piece) if index % 2 else _escaped(piece) for index, piece in pieces)


def _code(text: str) -> str:
    if _SAFE_IN_BACKTICKS.fullmatch(text):
        return f"`{summary.printable(text)}`"
    return f"<code>{_escaped(' '.join(text.split()))}</code>"


def _escaped(text: str) -> str:
    plain = _MARKUP.sub(r"\\\g<0>", summary.printable(text))
    return html.escape(_NUMBERED_ITEM.sub(r"\1\\", plain), quote=False)


def preformatted(text: str) -> str:
    escaped = html.escape(summary.printable(text), quote=False)
    return f"<pre>{escaped}</pre>" if text.strip() else ""
