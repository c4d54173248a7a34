"""This process's place among the workers that torchrun started, if it is one of them."""

import os
from dataclasses import dataclass, replace

from shardcheck.errors import BadInput
from shardcheck.options import Options


@dataclass(frozen=True)
class Worker:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def is_under_torchrun() -> bool:
    # A cluster may set RANK for any process; only torchrun sets this.
    return "TORCHELASTIC_RUN_ID" in os.environ


def this_worker() -> Worker | None:
    if not is_under_torchrun():
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    try:
        return Worker(*(int(os.environ[name]) for name in names))
    except (KeyError, ValueError):
        raise BadInput(
            f"TORCHELASTIC_RUN_ID is set, but not all of {', '.join(names)}.",
            "start shardcheck with torchrun, or unset it.",
        ) from None


def is_rank_zero() -> bool:
    """Whether this process is the one that reads the baseline and writes the report."""
    worker = this_worker()
    return worker is None or worker.rank == 0


def with_torchrun_world_size(options: Options) -> Options:
    """Under torchrun the ranks exist already."""
    if (worker := this_worker()) is None:
        return options
    if options.world_size not in (None, worker.world_size):
        raise BadInput(
            f"{options.world_size} ranks are asked for, and torchrun started {worker.world_size}.",
            "leave the number out under torchrun.",
        )
    return replace(options, world_size=worker.world_size)
