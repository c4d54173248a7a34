"""The errors of shardcheck, and the wording of their messages."""

import difflib
from collections.abc import Callable, Iterable
from typing import NoReturn


class BadInput(ValueError):
    """Something that the user gave cannot be checked. The command line exits 2."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}"


Refuse = Callable[[BadInput], NoReturn]
"""Ends the check from inside a rank. An exception would not do: the script might catch it."""


class NeedsGpu(RuntimeError):
    """A program has called something that has no stand-in on the CPU."""


class InternalError(RuntimeError):
    """A bug in shardcheck. The command line exits 4."""


def reason_of(error: BaseException) -> str:
    """A library's error on one line. Some, such as MemoryError, come without any words."""
    if words := " ".join(str(error).split()):
        return words
    return "it ran out of memory." if isinstance(error, MemoryError) else f"it raised {error!r}."


def last_line_of(error: InternalError) -> str:
    """Of its traceback."""
    return str(error).strip().rpartition("\n")[2]


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most likely misspells."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return by_lowercase[matches[0]] if matches else None
