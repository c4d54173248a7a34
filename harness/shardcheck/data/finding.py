"""A finding, and the line of the user's code that it points at."""

from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning"]
Stage = Literal[
    "first-weights",
    "inputs",
    "gathered-weights",
    "buffer",
    "output",
    "loss",
    "backward",
    "reduction",
    "gradient-write",
    "optimizer-state",
    "update",
    "weight-write",
    "copy",
]
"""The part of a step in which the first wrong value arises."""


@dataclass(frozen=True)
class Location:
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One fault. The first line of `message` is its headline."""

    check: str
    severity: Severity
    message: str
    fix: str = ""
    """Empty unless the cause is known."""
    cause: str | None = None
    """The id that `shardcheck explain` takes. None if the cause is not known."""
    parameters: tuple[str, ...] = ()
    step: int | None = None
    rank: int | None = None
    symptoms: tuple[str, ...] = ()
    """One line for each failure of a check that this fault explains."""
    location: Location | None = None
    traceback: str | None = None
    stage: Stage | None = None
    fix_checked: bool = False
    """The check was run again with the fix, and passed."""

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def explanation(self) -> list[str]:
        return self.message.splitlines()[1:]

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "parameters": list(self.parameters),
            "symptoms": list(self.symptoms),
            "location": self.location and vars(self.location),
        }
