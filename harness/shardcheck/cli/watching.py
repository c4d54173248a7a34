"""`--watch`: checks again, behind the same warm server, whenever the user's files change."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NoReturn

from rich.text import Text

from shardcheck import api
from shardcheck.cli.output import Outputs, show, show_error
from shardcheck.errors import BadInput
from shardcheck.report.model import Report

# Any such file beside a known one counts. It may have failed to import, or be the script's config.
_SOURCES = (".py", ".yaml", ".yml", ".toml")
_POLL_MILLISECONDS = 200
# A save is over after this pause. If it was not, its next write starts another check.
_QUIET_MILLISECONDS = 20


def watch_files(check: Callable[[], Report], words: Iterable[object], outputs: Outputs) -> NoReturn:
    """`words` are from the command line, and those that name files are watched from the start."""
    if api.is_under_torchrun():
        raise BadInput("--watch cannot restart torchrun's workers.", "run it without torchrun.")
    values = (str(word).rpartition("=")[2] for word in words if word)
    files = {Path(value).resolve() for value in values if _is_file(value)}
    while True:
        started = time.time()
        try:
            files.update(Path(source).resolve() for source in check().sources)
        except BadInput as error:
            if not files:
                raise
            show_error(error)
        show(Text("\nWatching for changes. Ctrl-C ends it.", "dim"), stderr=True)
        api.run_job(api.jobs.WarmUpJob())
        changed = _await_change(files - outputs.written, outputs.written, started)
        show(Text(f"{changed.name} has changed.\n", "bold"), stderr=True)


def _is_file(word: str) -> bool:
    with contextlib.suppress(OSError):  # An argument may be too long for a file's name.
        return Path(word).is_file()
    return False


def _await_change(files: Collection[Path], ignored: Collection[Path], since: float) -> Path:
    import watchfiles

    def matters(_change: object, name: str) -> bool:
        path = Path(name)
        is_source = path.suffix in _SOURCES and not path.name.startswith(".")
        return path in files or (is_source and path not in ignored)

    # Many editors save by replacing the file, so it is the folders that are watched.
    folders = {file.parent for file in files if file.parent.is_dir()} or {Path.cwd()}
    batches = watchfiles.watch(
        *folders,
        watch_filter=matters,
        recursive=False,
        step=_QUIET_MILLISECONDS,
        rust_timeout=_POLL_MILLISECONDS,
        yield_on_timeout=True,
    )
    while True:
        changed = [Path(name) for _, name in next(batches)]
        # An edit may also have been made while the check was running.
        for file in files:
            with contextlib.suppress(OSError):
                changed += [file] if file.stat().st_ctime > since else []
        if changed:
            return changed[0]
