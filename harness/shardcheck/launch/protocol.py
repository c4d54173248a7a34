"""What the caller, the warm server and a job say to each other.

All of it travels over inherited socket pairs: nothing listens, so nothing can connect.
"""

import sys
from dataclasses import dataclass

# Modules of these packages are safe to import once, in the server, for all later jobs.
_LIBRARIES = frozenset(
    {"accelerate", "numpy", "peft", "safetensors", "sympy", "torch", "transformers"}
)
_CHANGES_SETTINGS = "torch.testing._internal"


@dataclass(frozen=True)
class Request:
    function: str
    arguments: bytes
    """A pickled `Deferred`."""
    environment: dict[str, str]
    directory: str
    path: list[str]


@dataclass(frozen=True)
class TouchedDriver:
    """The server's last word: importing this module has initialised the CUDA driver."""

    module: str


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Answer:
    value: object
    error: Exception | None
    imported: tuple[str, ...]
    """The library modules that the job needed, for the server to import before the next."""


def imported_libraries() -> list[str]:
    names = (name for name in list(sys.modules) if not name.startswith(_CHANGES_SETTINGS))
    return [name for name in names if name.partition(".")[0] in _LIBRARIES]
