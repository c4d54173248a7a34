"""Writes a file whole or not at all."""

import os
import shutil
import sys
from pathlib import Path

from shardcheck.errors import BadInput
from shardcheck.report.annotations import defused


def require_writable(path: Path) -> None:
    """Raises BadInput if `write` would fail. Called before a run, so that no result is lost."""
    try:
        target = path.resolve()
        folder = next(parent for parent in target.parents if parent.exists())
        if target.is_dir():
            raise _unwritable(path, "it is a folder")
        if _is_stream(path):
            return
        if target.exists() and not os.access(target, os.W_OK):
            raise _unwritable(path, "it is read-only")
        if not folder.is_dir():
            raise _unwritable(path, f"{folder} is not a folder")
        draft = _draft_in(folder)
        draft.touch(exist_ok=False)
        draft.unlink()
    except (OSError, RuntimeError, StopIteration) as error:
        raise _unwritable(path, getattr(error, "strerror", None) or "it is no file name") from None


def write(path: Path, text: str) -> None:
    """Readers and other writers see the old file or the new one, never a part of either."""
    try:
        if _is_stream(path):
            sys.stdout.flush()
            with path.open("ab") as stream:
                # The stream may be a terminal or a CI log, which would obey escape codes or
                # workflow commands in the checked script's output.
                stream.write(defused(text).encode())
        else:
            _replace(path.resolve(), text.encode(errors="backslashreplace"))
    except OSError as error:
        raise _unwritable(path, str(error.strerror)) from None


def _replace(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_in(target.parent)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, is written to and never replaced."""
    is_descriptor = str(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
    return is_descriptor or (path.exists() and not path.is_file())


def _draft_in(folder: Path) -> Path:
    return folder / f".shardcheck-{os.urandom(8).hex()}"


def _unwritable(path: Path, reason: str) -> BadInput:
    return BadInput(f"{path} cannot be written: {reason}.", "choose a place that you can write to.")
