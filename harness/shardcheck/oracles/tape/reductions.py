"""Finds out whether a collective sums, averages or takes a maximum."""

from typing import Any

import torch.distributed as dist

from shardcheck.oracles.tape.graph import CannotFollow
from shardcheck.patching.user_code import module_of, stack


def reduction_of(boxed: Any, name: str | None) -> int:
    """The value of a `ReduceOp`, as the dispatcher passes it.

    torch 2.8 cannot open that box, so there the caller is asked. `name` is what a functional
    collective was given, and the functions of `torch.distributed` keep theirs in their options.
    """
    if boxed._has_method("op"):
        return int(boxed.op())
    if name:
        return int(getattr(dist.ReduceOp, name.upper()))
    callers = (frame for frame in stack() if module_of(frame) == dist.all_reduce.__module__)
    caller = next(callers, None)
    for value in caller.f_locals.values() if caller else ():
        if type(value).__name__.endswith("Options") and hasattr(value, "reduceOp"):
            return int(value.reduceOp.op)
    raise CannotFollow("this version of torch does not say how a collective reduces")
