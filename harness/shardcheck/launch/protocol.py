"""What the caller, the warm server and a job say to each other.

All of it travels over inherited socket pairs: nothing listens, so nothing can connect.
"""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from shardcheck.data.libraries import library_of

T_co = TypeVar("T_co", covariant=True)


class Job(Protocol[T_co]):
    """It is pickled, and run in a fresh fork of the warm server."""

    @property
    def warm(self) -> tuple[str, ...]:
        """Modules that are worth importing in the server, for this job and later ones."""

    def run(self) -> T_co: ...


@dataclass(frozen=True)
class Request:
    job: bytes
    """A pickled `Deferred`, which is opened only once `path` is in place."""
    environment: dict[str, str]
    directory: str
    path: list[str]
    replaced_variables: dict[str, str | None]
    remembered: dict[str, bytes]


@dataclass(frozen=True)
class TouchedDriver:
    """Sent by a server that then exits: importing this module has initialised the CUDA driver."""

    module: str


@dataclass(frozen=True)
class Answer:
    """A fork's last message. Those before it are text, which says how far it has come."""

    value: object
    error: Exception | None
    imported: tuple[str, ...]
    """The library modules that the job needed, for the server to import before the next."""
    remembered: dict[str, bytes]

    def result(self) -> object:
        if self.error is not None:
            raise self.error
        return self.value


def imported_libraries(but: Collection[str] = ()) -> list[str]:
    """The modules of this process that are safe to import in the warm server."""
    names = []
    for name in list(sys.modules):
        if name in but:
            continue
        library = library_of(name)
        if library.preload == "server" and not name.startswith(library.never_preload):
            names.append(name)
    return names


@dataclass
class CurrentJob:
    """What code behind the warm server can know of its job."""

    scratch: Path = field(default_factory=Path)
    """A private folder, which the server removes when the job has ended."""
    tell: Callable[[str], None] = lambda text: None
    imported: dict[str, None] = field(default_factory=dict)
    """The library modules that the job's ranks had to import for themselves."""
    replaced_variables: dict[str, str | None] = field(default_factory=dict)
    """The caller's values of the variables that were set for the script's imports."""
    sources: set[str] = field(default_factory=set)
    """The files of the user's modules that its ranks have imported."""
    remembered: dict[str, bytes] = field(default_factory=dict)
    """Results that depend on nothing but their key. The caller hands them from job to job."""


current_job = CurrentJob()


def announce(text: str) -> None:
    """Show the caller what the job is doing."""
    current_job.tell(text)
