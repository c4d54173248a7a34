"""What a command shows and writes."""

import contextlib
import json as json_module
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.style import Style
from rich.text import Text

from shardcheck.api import Gate, is_rank_zero
from shardcheck.data.finding import Location
from shardcheck.errors import BadInput
from shardcheck.report import annotations, files
from shardcheck.report.model import Report
from shardcheck.report.text import render

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}

_REPORT_FLAGS = ("--json", "--markdown", "--html")


class Outputs:
    """Made before the run, so that a path that cannot be used stops it at once."""

    def __init__(
        self,
        baseline: Path | None,
        update: bool,
        json: Path | None,
        markdown: Path | None,
        html: Path | None,
    ) -> None:
        if update and baseline is None:
            raise BadInput("--update has no baseline to write.", "add --baseline FILE.")
        if not is_rank_zero():
            baseline = json = markdown = html = None
        wanted = (json, _to_json), (markdown, _to_markdown), (html, _to_html)
        self._files = [(path, to_text) for path, to_text in wanted if path]
        for path, _ in self._files:
            files.require_writable(path)
        _require_distinct([path for path in (baseline, json, markdown, html) if path])
        self.gate = Gate(baseline, update, _accept_command()) if baseline else None
        self.recorded_workload = self.gate.workload if self.gate else None
        self.needs_plan = bool(baseline or html)

    def deliver(self, report: Report) -> int:
        """Returns the exit code."""
        try:
            for path, to_text in self._files:
                files.write(path, to_text(report))
        finally:
            if is_rank_zero():
                self._print(report)
        return EXIT_CODES[report.verdict]

    def _print(self, report: Report) -> None:
        show(render(report))
        if annotations.in_workflow():
            fallback = Location(str(self.gate.path), 1) if self.gate else None
            for line in annotations.lines(report, fallback):
                _write(Text(line))


def show(text: Text, *, stderr: bool = False) -> None:
    """Prints anything that may quote the user. Neither a terminal nor a runner will obey it."""
    _write(_inert(text), stderr=stderr)


def coloured(output: str) -> Text:
    """What a script printed, with its colours but without its links or hidden text."""
    # rich keeps only what follows a line's last carriage return, as for a progress bar.
    text = Text.from_ansi(output.replace("\r\n", "\n"))
    text.spans = [
        span._replace(style=Style(color=style.color, bgcolor=style.bgcolor, bold=style.bold))
        for span in text.spans
        if isinstance(style := span.style, Style)
    ]
    return text


def _inert(text: Text) -> Text:
    lines = []
    for line in text.split(allow_blank=True):
        defused = annotations.defused(line.plain)
        # A line that had to change loses its styles, whose positions no longer fit.
        lines.append(line if defused == line.plain else Text(defused))
    return Text("\n").join(lines)


def _write(text: Text, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    with console.capture() as captured:
        console.print(text)
    # A reader that has gone, or cannot spell a name, must not change the exit code.
    with contextlib.suppress(BrokenPipeError):
        console.file.write(
            captured.get().encode(console.encoding, "replace").decode(console.encoding)
        )
        console.file.flush()


@contextlib.contextmanager
def progress(in_logs: bool = False) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; anywhere else nothing, or with `in_logs` a line for each stage."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda text: show(Text(text), stderr=True) if in_logs else None
        return
    with console.status("starting torch") as status:
        yield lambda text: status.update(_inert(Text(text)))


def _require_distinct(paths: list[Path]) -> None:
    resolved = [path.resolve() for path in paths]
    for path, target in zip(paths, resolved, strict=True):
        if resolved.count(target) > 1:
            raise BadInput(f"{path} is given for two files.", "give each its own path.")


def _accept_command() -> str:
    """This command with --update, and without the reports, which CI may keep anywhere."""
    arguments = iter(click.get_current_context().find_root().obj or sys.argv[1:])
    kept = []
    for argument in arguments:
        if argument in _REPORT_FLAGS:
            next(arguments, None)
        elif argument.partition("=")[0] not in (*_REPORT_FLAGS, "--update"):
            kept.append(argument)
    # After a script's name, a flag would be the script's.
    at = 1 if kept[:1] == ["run"] else len(kept)
    return shlex.join(["shardcheck", *kept[:at], "--update", *kept[at:]])


def _to_json(report: Report) -> str:
    return json_module.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"


def _to_markdown(report: Report) -> str:
    from shardcheck.report.markdown import to_markdown

    return to_markdown([report])


def _to_html(report: Report) -> str:
    from shardcheck.report.html import to_html

    return to_html([report])
