"""Keeps a script from acting on the world once it is past its compared steps.

Its last lines may upload the model, send a message or shut the machine down, and the model that a
check has trained is none to publish. Downloads go on.
"""

import http.client
import inspect
import os
import re
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from shardcheck.patching import Function, override, patch, patch_everywhere
from shardcheck.patching.user_code import current_user_line, is_called_from, module_of, stack
from shardcheck.programs.script.files.tools import TOOLS

_LOCAL_PROGRAMS = frozenset({*TOOLS, "cd", "date", "df", "du", "echo", "ls", "sync", "test"})
_PROBERS = ("ctypes", "platform", "torch", "triton", "uuid")
"""These packages start programs only to learn about the machine, or to build kernels."""
_DOWNLOADERS = ("http.client", "urllib3.", "huggingface_hub.")
"""Requests of the first two are sorted by their method, and the Hub's uploads do nothing."""


class NotSent(RuntimeError):
    """It is no `OSError`, on which a client would try again and again."""


def withhold(is_on: Callable[[], bool], note: Callable[[str], None]) -> None:
    def refuse(what: str) -> NotSent:
        note(f"After the compared steps, {what}{_where()} was not let out.")
        return NotSent(f"shardcheck lets out no {what.partition(' ')[2]}")

    def request(
        original: Function, connection: Any, method: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        if method.upper() not in ("GET", "HEAD") and is_on():
            raise refuse(f"a {method} request to {connection.host}")
        return original(connection, method, *args, **kwargs)

    def connect(own: socket.socket, address: Any) -> None:
        is_internet = own.family in (socket.AF_INET, socket.AF_INET6)
        if is_internet and is_on() and not is_called_from(*_DOWNLOADERS):
            raise refuse(f"a connection to {address[0]}")
        super(socket.socket, own).connect(address)

    def skips(command: Any) -> bool:
        others = [name for name in _programs_in(command) if name not in _LOCAL_PROGRAMS]
        if not (others and is_on()) or _starter() in _PROBERS:
            return False
        note(f"After the compared steps, `{others[0]}`{_where()} was not started.")
        return True

    def start_process(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        if skips(call.arguments["args"]):
            call.arguments.update(args="true", executable=None)
        original(*call.args, **call.kwargs)

    patch(http.client.HTTPConnection, "putrequest", request)
    override(socket.socket, "connect", connect)
    patch(subprocess.Popen, "__init__", start_process)
    patch_everywhere(os, "system", lambda run, command: 0 if skips(command) else run(command))


def _programs_in(command: Any) -> list[str]:
    """The first word of a list of arguments, or of each command in a shell line."""
    if not isinstance(command, str | bytes | os.PathLike):
        return [os.path.basename(os.fsdecode(word)) for word in list(command)[:1]]  # noqa: PTH119
    commands = re.split(r"[;|\n(`]|(?<![<>])&", os.fsdecode(command))
    return [each.split()[0] for each in commands if each.strip()]


def _starter() -> str:
    """The package that asks for a child program."""
    packages = (module_of(frame).partition(".")[0] for frame in stack())
    ways_to_start = ("asyncio", "os", "shardcheck", "subprocess")
    return next((each for each in packages if each not in ways_to_start), "")


def _where() -> str:
    return f" at {line}" if (line := current_user_line()) else ""
