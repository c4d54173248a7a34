"""A rank's default process group, and the group that carries shardcheck's own CPU tensors."""

import contextlib
import functools
from datetime import timedelta

import torch
import torch.distributed as dist

NCCL_AND_GLOO = "cpu:gloo,cuda:nccl"
# The watchdog ends a run; the backend's own timeout must never come first.
_NEVER = timedelta(days=7)
# A script's patches replace these functions in every module. A partial keeps the real ones.
_init = functools.partial(dist.init_process_group, timeout=_NEVER)
_destroy = functools.partial(dist.destroy_process_group)

_store: dist.Store | None = None
_cpu_group: dist.ProcessGroup | None = None


def join_default_group(backend: str, store: dist.Store, rank: int, world_size: int) -> None:
    global _store, _cpu_group
    _store = store
    _init(backend, store=store, rank=rank, world_size=world_size)
    # NCCL takes no CPU tensors. And on the default group, a collective that the program calls on
    # one rank alone would pair up with one of ours.
    _cpu_group = dist.new_group(backend="gloo", timeout=_NEVER)


def remake_default_group(backend: str) -> None:
    """Every rank must call this, before the program has a group of its own."""
    assert _store is not None
    rank, world_size = dist.get_rank(), dist.get_world_size()
    _destroy()
    join_default_group(backend, dist.PrefixStore("remade", _store), rank, world_size)


def cpu_group() -> dist.ProcessGroup | None:
    """All ranks, for our own CPU tensors and objects."""
    return _cpu_group


def group_for(tensor: torch.Tensor) -> dist.ProcessGroup | None:
    return _cpu_group if tensor.is_cpu else None


def first_proposal(question: str, proposal: int) -> int:
    """What the first rank to ask this question proposed. It waits for no other rank."""
    assert _store is not None
    return int(_store.compare_set(f"proposal {question}", "", str(proposal)))


def announce_finished(rank: int) -> None:
    """Under torchrun the store may have gone with its node, and then no rank is left to tell."""
    if _store is not None:
        with contextlib.suppress(RuntimeError):
            _store.add(f"finished {rank}", 1)


def has_finished(rank: int) -> bool:
    assert _store is not None
    return _store.add(f"finished {rank}", 0) > 0
