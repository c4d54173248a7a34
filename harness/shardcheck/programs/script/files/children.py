"""Lets a script's child programs use the overlay, as far as plain shell commands go.

The real shell runs each line. It finds the tools of `tools.py` first on its PATH, and asks one of
them where a redirection or a `cd` must lead.
"""

import contextlib
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardcheck.patching import Function, patch, patch_everywhere
from shardcheck.programs.script.files import tools
from shardcheck.programs.script.files.caches import Caches
from shardcheck.programs.script.files.overlay import Overlay

_SHELLS = ("sh", "bash", "dash", "zsh")
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_PATH_USE = re.compile(
    rf"""
    {_QUOTED}
    | (?P<operator> >[>|]? | < | (?:^|(?<=[;&|(\n]))\s*cd(?=\s) )
      [ \t]* (?P<path> (?!-|/dev/) (?:{_QUOTED}|[^\s;&|<>()'"\\])+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_OTHER_SYNTAX = re.compile(r"<<|<>|\(\(|\[\[|\$\(|`|\$\{\w*[^\w}]")
"""In these, an angle bracket need not be a redirection, and quotes may nest."""
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1));"
    f"from {tools.__name__} import main; sys.exit(main(*sys.argv[1:]))"
)


def redirect_children(overlay: Overlay, own: Path, caches: Caches) -> None:
    python = [sys.executable, "-I", "-B", "-c", _BOOT, json.dumps(sys.path)]

    def with_tools(environment: Mapping[str, str]) -> str:
        folder = Path(overlay.folder, "bin")
        if not folder.exists():
            _install_tools(folder, [*python, overlay.folder, str(own), json.dumps(caches.folders)])
        return os.pathsep.join([str(folder), *os.get_exec_path(environment)])

    def run_shell(real: Function, /, command: Any) -> Any:
        line = located(os.fsdecode(command))
        return real(f"PATH={shlex.quote(with_tools(os.environ))}; export PATH; {line}")

    def start_process(real: Function, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(real).bind(*args, **kwargs)
        given = call.arguments
        given["args"] = _with_located_line(given["args"], given.get("shell", False))
        environment = os.environ if given.get("env") is None else given["env"]
        if b"PATH" not in dict(environment):
            given["env"] = {**environment, "PATH": with_tools(environment)}
        if given.get("cwd") is not None:
            given["cwd"] = overlay.view.find(given["cwd"]).source
        real(*call.args, **call.kwargs)

    patch_everywhere(os, "system", run_shell)
    patch(subprocess.Popen, "__init__", start_process)


def located(line: str) -> str:
    """The shell line, in which each redirection and `cd` first looks its path up in the overlay."""

    def locate(match: re.Match[str]) -> str:
        if match["operator"] is None:
            return match[0]
        operator = match["operator"]
        return f"{operator} \"$({tools.LOCATE} '{operator.strip()}' {match['path']})\""

    return line if _OTHER_SYNTAX.search(line) else _PATH_USE.sub(locate, line)


def _with_located_line(command: Any, is_line: bool) -> Any:
    if isinstance(command, str | bytes | os.PathLike):
        return located(os.fsdecode(command)) if is_line else command
    match list(command):
        case [shell, str(flags), str(line), *rest] if re.fullmatch(r"-[a-z]*c", flags):
            is_shell = os.path.basename(shell) in _SHELLS  # noqa: PTH119
            return [shell, flags, located(line) if is_shell else line, *rest]
        case words:
            return words


def _install_tools(folder: Path, command: list[str]) -> None:
    # Another rank may be doing the same, so the folder gets its name once it is complete.
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    for name in (*tools.TOOLS, tools.LOCATE):
        (draft / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} {name} "$@"\n')
        (draft / name).chmod(0o700)
    with contextlib.suppress(OSError):
        draft.rename(folder)
