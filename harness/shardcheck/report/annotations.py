"""Findings as GitHub Actions annotations."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardcheck.data.finding import Location
from shardcheck.data.quantities import counted
from shardcheck.report import summary
from shardcheck.report.model import Report

# The runner keeps this many annotations of each level in a step, and this much of each message.
_MOST_OF_A_LEVEL = 10
_MOST_CHARACTERS = 4096
_CUT = "\n[...]\n"

_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = {**_IN_MESSAGE, **str.maketrans({":": "%3A", ",": "%2C"})}
# The start of a workflow command: `::` at the start of a line, or the older `##[` anywhere.
_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|##(?=\[)", re.MULTILINE)


@dataclass(frozen=True)
class Annotation:
    level: str
    title: str
    message: str
    places: tuple[Location | None, ...] = ()
    """The annotation is attached to the first of these that lies in the repository."""


def in_workflow() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def defused(text: str) -> str:
    """Makes `text` safe for a job's log, where the runner obeys a line such as `::add-mask::x`."""
    return _COMMAND.sub(r"\g<0> ", summary.printable(text))


def lines(report: Report, fallback: Location | None = None) -> Iterator[str]:
    """The workflow commands for a workflow step that has only this report."""
    return commands(of_report(report, fallback))


def of_report(report: Report, fallback: Location | None) -> Iterator[Annotation]:
    """`fallback` is the place for whatever has no line of its own in the repository."""
    for finding in summary.errors_first(report.findings):
        level = "error" if report.strict else finding.severity
        title = f"{finding.cause or finding.check} in {report.title}"
        message = "\n".join([finding.message, *finding.symptoms, *summary.fix_line(finding)])
        yield Annotation(level, title, message, (finding.location, fallback))
    if report.verdict == "inconclusive":
        title = f"inconclusive: {report.title}"
        yield Annotation("error", title, "\n".join(report.doubts), (fallback,))


def commands(annotations: Iterable[Annotation]) -> Iterator[str]:
    """The workflow commands for all the annotations of one workflow step.

    If a level has more than the runner keeps, the last one that is kept lists the rest.
    """
    by_level: dict[str, list[Annotation]] = {"error": [], "warning": []}
    for annotation in annotations:
        by_level[annotation.level].append(annotation)
    for level, kept in by_level.items():
        if len(kept) > _MOST_OF_A_LEVEL:
            last = _MOST_OF_A_LEVEL - 1
            kept = [*kept[:last], _summed_up(level, kept[last:])]
        for each in kept:
            yield command(level, each.title, each.message, *each.places)


def _summed_up(level: str, rest: list[Annotation]) -> Annotation:
    listed = []
    for each in rest:
        headline = each.message.partition("\n")[0]
        listed.append(f"{each.title}: {headline}")
    message = "\n".join([*listed, "The log of this step has them all."])
    return Annotation(level, counted(len(rest), f"more {level}"), message)


def command(level: str, title: str, message: str, *places: Location | None) -> str:
    """One annotation, at the first of `places` that lies in the repository."""
    values = {**_first_in_repository(places), "title": f"shardcheck: {title}"}
    escaped = {key: summary.printable(text).translate(_IN_PROPERTY) for key, text in values.items()}
    properties = ",".join(f"{key}={text}" for key, text in escaped.items())
    text = _shortened(summary.printable(message))
    return f"::{level} {properties}::{text.translate(_IN_MESSAGE)}"


def _shortened(message: str) -> str:
    """Cuts the middle of a long message. The runner would cut its end, which holds the fix."""
    units = message.encode("utf-16-le")  # The runner counts UTF-16 code units, of two bytes each.
    if len(units) <= 2 * _MOST_CHARACTERS:
        return message
    half = 2 * ((_MOST_CHARACTERS - len(_CUT)) // 2)
    start, end = (part.decode("utf-16-le", "ignore") for part in (units[:half], units[-half:]))
    return start + _CUT + end


def _first_in_repository(places: Iterable[Location | None]) -> dict[str, str]:
    root = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    for place in filter(None, places):
        if (file := Path(place.file).resolve()).is_relative_to(root):
            return {"file": file.relative_to(root).as_posix(), "line": str(place.line)}
    return {}
