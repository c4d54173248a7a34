"""How much of a script's job is checked, beside its first steps."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from shardcheck.errors import BadInput


@dataclass(frozen=True)
class Extent:
    joined: bool = False
    finish: bool = True
    """Whether to wind the script down after the compared steps."""
    resume: tuple[str, ...] | None = None
    """What a second launch gets after the script's own arguments. With None there is none."""


def resume_arguments(resume: bool | Sequence[object]) -> tuple[str, ...] | None:
    """Reads the `resume` of `verify_script`."""
    if isinstance(resume, str):
        raise BadInput("The arguments for resuming are one string.", f"pass {resume.split()}.")
    if isinstance(resume, Sequence):
        return tuple(map(str, resume))
    return () if resume else None


def split_arguments(line: str) -> list[str]:
    """Reads `--resume-args`."""
    try:
        return shlex.split(line)
    except ValueError as error:
        raise BadInput(f"--resume-args cannot be split: {error}.", "mend its quotes.") from None
