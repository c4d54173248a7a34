"""What a command prints and writes: its progress, its report and the report's files."""

import contextlib
import json as json_module
import shlex
import sys
from pathlib import Path

import click
from rich.console import Console
from rich.style import Style
from rich.text import Span, Text

from shardcheck.api import Gate, check, is_rank_zero, jobs
from shardcheck.cli.progress import Progress
from shardcheck.data.finding import Location
from shardcheck.data.progress import Phase
from shardcheck.errors import BadInput
from shardcheck.report import annotations, files
from shardcheck.report.model import Report
from shardcheck.report.text import render

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}

_REPORT_FLAGS = ("--json", "--markdown", "--html")
_SECONDS_BETWEEN_LINES = 30.0


class Outputs:
    """The baseline and the report files that a command was given.

    It is built before the job runs, so that an unusable path is reported at once. Under torchrun,
    only rank 0 prints and writes.
    """

    def __init__(
        self,
        json: Path | None,
        markdown: Path | None,
        html: Path | None,
        baseline: Path | None = None,
        update: bool = False,
        timings: bool = False,
    ) -> None:
        self._shows_timings = timings
        if update and baseline is None:
            raise BadInput("--update has no baseline to write.", "add --baseline FILE.")
        if not is_rank_zero():
            baseline = json = markdown = html = None
        wanted = (json, _to_json), (markdown, _to_markdown), (html, _to_html)
        self._files = [(path, convert) for path, convert in wanted if path]
        for path, _ in self._files:
            files.require_writable(path)
        self._paths = [path for path in (baseline, json, markdown, html) if path]
        _require_distinct(self._paths)
        self.gate = Gate(baseline, update, _accept_command()) if baseline else None
        self.recorded_workload = self.gate.workload if self.gate else None
        self.needs_plan = bool(baseline or html)

    def reserve(self, path: Path) -> None:
        """Checks the path of one more file, which the command writes itself."""
        files.require_writable(path)
        _require_distinct([*self._paths, path])

    @property
    def written(self) -> set[Path]:
        return {path.resolve() for path in self._paths}

    def run_job(self, job: jobs.ReportJob, log_progress: bool = False) -> Report:
        """Runs the job behind a spinner, and compares its report with the baseline, if any.

        Without a terminal, a long job prints a line now and then; with `log_progress`, each one.
        """
        console = Console(stderr=True)
        with contextlib.ExitStack() as stack:
            if console.is_terminal:
                status = stack.enter_context(console.status(Phase.IMPORTS))
                progress = Progress(lambda text: status.update(_defused(Text(text))))
            else:
                progress = Progress(_log_stage, 0.0 if log_progress else _SECONDS_BETWEEN_LINES)
            report = check(job, self.gate, progress)
        if self._shows_timings and is_rank_zero():
            show(Text("\n").join([*progress.table(report.own_seconds), Text()]), stderr=True)
        return report

    def delivered(self, report: Report) -> Report:
        """Writes the files, and prints the report even if that fails."""
        try:
            for path, convert in self._files:
                files.write(path, convert(report))
        finally:
            if is_rank_zero():
                self._print(report)
        return report

    def _print(self, report: Report) -> None:
        show(render(report))
        if annotations.in_workflow():
            fallback = Location(str(self.gate.path), 1) if self.gate else None
            for line in annotations.lines(report, fallback):
                _write(Text(line))


def _log_stage(stage: str) -> None:
    show(Text(stage), stderr=True)


def show(text: Text, *, stderr: bool = False) -> None:
    """Prints text that may quote the user's program, so it is defused first."""
    _write(_defused(text), stderr=stderr)


def show_error(error: BadInput) -> None:
    show(Text.assemble(("Error: ", "bold red"), str(error)), stderr=True)


def coloured(output: str) -> Text:
    """What a script printed, with its colours but without its links or hidden text."""
    # rich keeps only what follows a line's last carriage return, as for a progress bar.
    text = Text.from_ansi(output.replace("\r\n", "\n"))
    spans, text.spans = text.spans, []
    for start, end, style in spans:
        if isinstance(style, Style):
            visible = Style(color=style.color, bgcolor=style.bgcolor, bold=style.bold)
            text.spans.append(Span(start, end, visible))
    return text


def _defused(text: Text) -> Text:
    """Disarms whatever a terminal or a GitHub Actions runner would take for a command."""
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
    # Neither a closed pipe nor a character that the encoding lacks may change the exit code.
    encodable = captured.get().encode(console.encoding, "replace").decode(console.encoding)
    with contextlib.suppress(BrokenPipeError):
        console.file.write(encodable)
        console.file.flush()


def _require_distinct(paths: list[Path]) -> None:
    resolved = [path.resolve() for path in paths]
    for path, target in zip(paths, resolved, strict=True):
        if resolved.count(target) > 1:
            raise BadInput(f"{path} is given for two files.", "give each its own path.")


def _accept_command() -> str:
    """The command line that accepts a changed plan: the current one, with --update.

    The report flags are dropped, since their paths may exist only on the CI machine.
    """
    context = click.get_current_context()
    words, script = list(context.find_root().obj or sys.argv[1:]), context.params.get("script_line")
    end = len(words) - (1 + len(script.arguments) if script else 0)
    arguments, kept = iter(words[:end]), []
    for argument in arguments:
        if argument in _REPORT_FLAGS:
            next(arguments, None)
        elif argument.partition("=")[0] not in (*_REPORT_FLAGS, "--update", "--watch"):
            kept.append(argument)
    # Whatever follows a script's name is passed to the script, so the flag must come first.
    at = 1 if script or kept[:1] == ["run"] else len(kept)
    return shlex.join(["shardcheck", *kept[:at], "--update", *kept[at:], *words[end:]])


def _to_json(report: Report) -> str:
    return json_module.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"


def _to_markdown(report: Report) -> str:
    from shardcheck.report.markdown import to_markdown

    return to_markdown([report])


def _to_html(report: Report) -> str:
    from shardcheck.report.html import to_html

    return to_html([report])
