"""Puts the records of a trail into words."""

from collections.abc import Sequence

from shardcheck.data.finding import Location, Stage
from shardcheck.data.trail import Sketch, Use, Value
from shardcheck.judge.phrases import at, listed, subject

_MOST_LINES = 3


def describe_value(value: Value, keys: list[str]) -> tuple[Stage, list[str], str]:
    """The stage of a value, the names to report, and the value in words."""
    module = describe_module(value.module)
    if value.kind == "output":
        return "output", [value.module], f"the output of {module}"
    if value.kind == "input" and value.caller is None:
        return "inputs", [value.module], f"the input of {module}"
    if value.kind == "input":
        what = f"what {describe_module(value.caller or '')} passes to {module}"
        return "output", [value.caller or "", value.module], what
    if value.kind == "buffer":
        return "buffer", keys, f"the buffer {subject(keys)}"
    return "gathered-weights", keys, f"the weight {subject(keys)}"


def describe_difference(ours: Sketch | None, theirs: Sketch | None) -> str:
    if ours is None or theirs is None:
        return "With FSDP it has no values in memory"
    if ours.shape != theirs.shape:
        return f"It has the shape {ours.shape} in place of {theirs.shape}"
    if bool(ours.nans) != bool(theirs.nans):
        return f"It has NaNs only {'with' if ours.nans else 'without'} FSDP"
    return f"It is off by about {ours.distance(theirs) / (theirs.norm or 1):.1e} of its norm"


def describe_use(use: Use) -> str:
    if use.action == "reduces":
        return (
            f"`{use.operator}`{at(use.location)} is taken over one rank's shard of the {use.role}."
        )
    return f"The code{at(use.location)} reads {use.names[0]} outside the call of its unit."


def describe_writes(writes: Sequence[Use]) -> str:
    """As in "`mul_` at train.py:30"."""
    lines: dict[Location | None, str] = {}
    for use in writes:
        lines.setdefault(use.location, f"`{use.operator}`{at(use.location)}")
    return listed(list(lines.values())[:_MOST_LINES])


def describe_module(module: str) -> str:
    return module or "the model"
