"""`mkdir`, `rm`, `cp` and the like, for a script's child programs: they work on the run's overlay.

Each call is a process of its own. A flag that is not known here is left to the real tool.
"""

# pathlib would drop the end of `folder/.` and `folder/`, which these tools heed.
# ruff: noqa: PTH102, PTH103, PTH105, PTH106, PTH108, PTH112, PTH114, PTH118, PTH119, PTH123, PTH207

import getopt
import glob
import json
import os
import posix
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from shardcheck.programs.script.files.caches import Caches
from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.files.redirect import redirect_files

Flags = Collection[str]
"""The letters of the flags that were given."""

LOCATE = "shardcheck-locate"
"""`LOCATE OPERATOR PATH` prints the path that a shell must use for this redirection, or `cd`."""
_LONG_FLAGS = {"append": "a", "force": "f", "parents": "p", "recursive": "r", "verbose": "v"}


def _mkdir(flags: Flags, paths: list[str]) -> None:
    for path in paths:
        if "p" in flags:
            os.makedirs(path, exist_ok=True)
        else:
            os.mkdir(path)


def _rmdir(_flags: Flags, paths: list[str]) -> None:
    for path in paths:
        os.rmdir(path)


def _rm(flags: Flags, paths: list[str]) -> None:
    for path in paths:
        if _is_folder(path) and ("r" in flags or "R" in flags):
            shutil.rmtree(path)
        elif os.path.lexists(path) or "f" not in flags:
            os.unlink(path)


def _cp(flags: Flags, paths: list[str]) -> None:
    is_recursive = any(flag in flags for flag in "rRa")
    copy = shutil.copy2 if "p" in flags or "a" in flags else shutil.copy
    for source, target in _pairs(paths):
        if is_recursive and _is_folder(source):
            shutil.copytree(source, target, symlinks=True, copy_function=copy, dirs_exist_ok=True)
        else:
            copy(source, target, follow_symlinks=not is_recursive)


def _mv(_flags: Flags, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        os.replace(source, target)


def _ln(flags: Flags, paths: list[str]) -> None:
    if len(paths) == 1:
        paths = [*paths, "."]
    replaces_link = "n" in flags and len(paths) == 2 and os.path.islink(paths[1])
    for source, target in [(paths[0], paths[1])] if replaces_link else _pairs(paths):
        if "f" in flags and os.path.lexists(target):
            os.unlink(target)
        (os.symlink if "s" in flags else os.link)(source, target)


def _touch(_flags: Flags, paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


def _cat(_flags: Flags, paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


def _tee(flags: Flags, paths: list[str]) -> None:
    mode = "ab" if "a" in flags else "wb"
    files = [sys.stdout.buffer, *(open(path, mode) for path in paths)]  # noqa: SIM115
    while chunk := os.read(0, 1 << 16):
        for file in files:
            file.write(chunk)
            file.flush()


def _pairs(paths: list[str]) -> Iterator[tuple[str, str]]:
    """Each source with its target: the last path itself, or a name in it if that is a folder."""
    *sources, last = paths
    if len(sources) != 1 and not (sources and os.path.isdir(last)):
        raise NotADirectoryError(f"{last} is not a folder to put the other paths in")
    for source in sources:
        name = os.path.basename(source.rstrip("/"))
        yield source, os.path.join(last, name) if os.path.isdir(last) else last


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


TOOLS: dict[str, tuple[str, Callable[[Flags, list[str]], None]]] = {
    "cat": ("", _cat),
    "cp": ("afprRv", _cp),
    "ln": ("fnsv", _ln),
    "mkdir": ("pv", _mkdir),
    "mv": ("fv", _mv),
    "rm": ("frRv", _rm),
    "rmdir": ("v", _rmdir),
    "tee": ("a", _tee),
    "touch": ("", _touch),
}
"""Each tool's flags, and its function."""


def main(layer: str, own: str, caches: str, name: str, *arguments: str) -> int | str:
    """Returns the exit code, or the message of a failure."""
    overlay = Overlay(Path(layer), Path(own), Caches(json.loads(caches)).shares)
    if name == LOCATE:
        print(_locate(overlay, *arguments))
        return 0
    letters, tool = TOOLS[name]
    try:
        options, operands = getopt.gnu_getopt(list(arguments), letters, list(_LONG_FLAGS))
    except getopt.GetoptError:
        options, operands = [], []
    if not operands or "-" in operands:
        _become_real_tool(name, arguments, f"{layer}/bin")
    redirect_files(overlay)
    flags = [_LONG_FLAGS.get(flag[2:], flag[1]) for flag, _ in options]
    try:
        tool(flags, [path for operand in operands for path in _expanded(operand)])
    except OSError as error:
        return f"{name}: {error}"
    return 0


def _locate(overlay: Overlay, operator: str, *words: str) -> str:
    path = " ".join(words)  # A shell does not split the target of a redirection.
    try:
        if operator.startswith(">"):
            flags = os.O_WRONLY | os.O_CREAT | (0 if operator == ">>" else os.O_TRUNC)
            if not path.startswith("/dev/"):
                os.close(overlay.open(path, flags, 0o666))
        return overlay.view.find(path).source
    except OSError:
        return "/dev/null/" + path  # The shell fails on it, and names the path.


def _expanded(operand: str) -> list[str]:
    """A shell hands on a pattern that no real file matches. The run's own files may match it."""
    return [operand] if os.path.lexists(operand) else sorted(glob.glob(operand)) or [operand]


def _become_real_tool(name: str, arguments: tuple[str, ...], ours: str) -> None:
    others = os.pathsep.join(folder for folder in os.get_exec_path() if folder != ours)
    posix.execv(shutil.which(name, path=others) or name, [name, *arguments])
