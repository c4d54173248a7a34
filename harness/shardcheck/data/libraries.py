"""What shardcheck knows of each library. The modules of `integrations` fill this table in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Library:
    """How to treat one third-party package. The defaults describe a package that is unknown."""

    package: str
    tested: tuple[str, str] | None = None
    """The oldest and the newest version whose private APIs shardcheck was run with."""
    is_framework: bool = False
    """It never counts as the user's code, even when it runs from a source checkout."""
    sees_the_cpu: bool = False
    """It is shown neither the pretend GPU nor the reference's DTensors: it would call kernels."""
    stand_in_version: str | None = None
    """It needs a GPU. Where it cannot be imported, a program gets a placeholder of this version."""
    defines_kernels: bool = False
    """Calls to its placeholder only define kernels, and succeed. Launching a kernel fails."""
    plain_versions: Mapping[str, str] = field(default_factory=dict)
    """For the dotted name of each of its kernels, what replaces it, in `fake_cuda.plain`."""
    preload: Literal["never", "job", "server"] = "never"
    """Where it may be imported ahead of the ranks: in each job, or once in the warm server."""
    never_preload: tuple[str, ...] = ()
    """Prefixes of its modules whose import changes global settings."""
    also_imports: tuple[str, ...] = ()
    """Dotted names that a script which imports it is sure to need."""
    read_at_import: tuple[str, ...] = ()
    """Prefixes of the environment variables that it reads only once."""
    script_environment: tuple[tuple[str, str], ...] = ()
    """Environment variables, as (name, value), that are set for it when a script is checked."""
    is_inert: bool = False
    """A checked script gets a stand-in that accepts every call and does nothing."""
    takes_config: bool = False
    """An accelerate config can switch FSDP on for a script that uses it."""
    cache_folders: Callable[[], list[str]] = list
    """Its download caches, which a check shares with the user's real runs."""
    cache_keepers: tuple[str, ...] = ()
    """Prefixes of its modules that may change what is already in such a cache."""


LIBRARIES: dict[str, Library] = {}
_UNKNOWN = Library("")


def register(library: Library) -> None:
    LIBRARIES[library.package] = library


def library_of(module: str) -> Library:
    """The library that a dotted name belongs to; a blank one if it is unknown."""
    return LIBRARIES.get(module.partition(".")[0], _UNKNOWN)
