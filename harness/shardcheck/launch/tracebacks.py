"""Shortens the tracebacks and stack dumps of a rank to what concerns the user."""

import re
import traceback
from collections.abc import Iterable

from shardcheck.data.finding import Location
from shardcheck.patching.user_code import OUR_FOLDER, folders_of, innermost_user_line

_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def describe_exception(error: BaseException) -> tuple[str, Location | None]:
    """Its traceback, shortened, and the user's innermost line."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = _relevant_frames(link.stack)
        link = link.__cause__ or link.__context__
    return "".join(report.format()), _line_in(report.stack)


def describe_dump(dump: str) -> tuple[str, Location | None]:
    """The same for what `faulthandler` wrote, which lists the main thread last."""
    threads = dump.split("(most recent call first)")
    # A main thread that only joins another one is of less interest than one that is in torch.
    in_torch = [each for each in threads if any(folder in each for folder in folders_of("torch"))]
    is_joining = "threading.py" in threads[-1].strip().partition("\n")[0]
    lines = _DUMPED_FRAME.findall(in_torch[-1] if is_joining and in_torch else threads[-1])
    stack = [traceback.FrameSummary(file, int(line), name) for file, line, name in lines[::-1]]
    stack = _relevant_frames(stack)
    heading = "Stack (most recent call last):\n" if stack else ""
    return heading + "".join(traceback.format_list(stack)), _line_in(stack)


def _relevant_frames(stack: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Without our frames, and of torch's only the last, where it stopped."""
    theirs = [frame for frame in stack if not frame.filename.startswith((OUR_FOLDER, "<"))]
    in_torch = folders_of("torch")
    kept = [frame for frame in theirs[:-1] if not frame.filename.startswith(in_torch)] + theirs[-1:]
    return [traceback.FrameSummary(each.filename, each.lineno, each.name) for each in kept]


def _line_in(stack: list[traceback.FrameSummary]) -> Location | None:
    return innermost_user_line((frame.filename, frame.lineno) for frame in reversed(stack))
