"""Makes a script's own launch code use the ranks and the process group that already exist."""

import io
import multiprocessing.context
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import BackendConfig

from shardcheck.errors import BadInput, Refuse
from shardcheck.launch import groups
from shardcheck.patching import (
    Function,
    around,
    converting,
    override,
    override_everywhere,
    patch,
    returning,
)


class OtherWorldSize(BadInput):
    """The script spawns another number of processes than the check has ranks."""

    ranks: int


def adopt_process_group(
    on_join: Callable[[], None], on_nccl: Callable[[], None]
) -> "_DefaultGroup":
    """`on_nccl` is called when a request for NCCL gets gloo."""
    group = _DefaultGroup(on_join, on_nccl)
    wrappers: dict[str, Function] = {
        "init_process_group": group.init,
        "destroy_process_group": group.destroy,
        "new_group": converting(2, "backend", group.available),
    }
    override_everywhere(
        {(dist, name): around(getattr(dist, name), wrappers[name]) for name in wrappers}
    )
    override(dist, "is_initialized", lambda: group.is_joined)
    patch(DeviceMesh, "__init__", group.joining)  # It makes the default group if that is missing.
    return group


class _DefaultGroup:
    """It exists from the start, but the script sees it only once it has asked for it."""

    def __init__(self, on_join: Callable[[], None], on_nccl: Callable[[], None]) -> None:
        self.is_joined = False
        self._on_join, self._on_nccl = on_join, on_nccl
        self._process, self.has_nccl = os.getpid(), "nccl" in dist.get_backend()

    def available(self, backend: Any) -> Any:
        if self.has_nccl or "nccl" not in str(backend).lower():
            return backend
        self._on_nccl()
        return "gloo"

    def init(self, _real: Function, backend: Any = None, *_args: Any, **_kwargs: Any) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "shardcheck cannot follow ranks that a script starts one by one. "
                "Start them with torch.multiprocessing.spawn, or leave that to a launcher."
            )
        self.available(backend)
        if self.has_nccl and not self.is_joined and _carries_cpu_tensors(backend):
            groups.remake_default_group(groups.NCCL_AND_GLOO)
        self._join()

    def joining(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._join()
        return real(*args, **kwargs)

    def destroy(self, real: Function, group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            real(group)

    def _join(self) -> None:
        self.is_joined = True
        self._on_join()


def _carries_cpu_tensors(backend: str | None) -> bool:
    config = BackendConfig(dist.Backend(backend or dist.Backend.UNDEFINED))
    return "cpu" in config.get_device_backend_map()


def spawn_in_place(
    on_spawn: Callable[[], None],
    become_child: Callable[[], None],
    refuse: Refuse,
) -> None:
    """`mp.spawn` calls its function in this rank, with the arguments that rank 0 gave it."""

    def start(
        fn: Function,
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        if nprocs != (ranks := dist.get_world_size()):
            error = OtherWorldSize(
                f"The script spawns {nprocs} processes, and the check has {ranks} ranks.",
                f"pass `-n {nprocs}`, or leave -n out.",
            )
            error.ranks = nprocs
            refuse(error)
        dist.barrier(groups.cpu_group())
        on_spawn()
        if start_method != "fork":
            arguments = _SpawnArguments((fn, args))
            become_child()
            fn, args = arguments.open()
        fn(dist.get_rank(), *args)
        return None if join else _Finished()

    override_everywhere({(torch.multiprocessing, "start_processes"): start})


class _SpawnArguments(pickle.Pickler):
    """Rank 0's contents, pickled as for a child. Queues and locks stay each rank's own."""

    def __init__(self, contents: object) -> None:
        super().__init__(file := io.BytesIO())
        self._kept: list[object] = []
        self.dump(contents)
        self._data = [file.getvalue()]
        dist.broadcast_object_list(self._data, src=0, group=groups.cpu_group())

    def persistent_id(self, obj: object) -> int | None:
        if "multiprocessing" not in type(obj).__module__:
            return None
        self._kept.append(obj)
        return len(self._kept) - 1

    def open(self) -> Any:
        kept = self._kept

        class Opener(pickle.Unpickler):
            def persistent_load(self, pid: int) -> object:
                return kept[pid]

        return Opener(io.BytesIO(self._data[0])).load()


class _Finished:
    join = returning(True)


def fork_all_children() -> None:
    """A worker that is spawned afresh would have neither the overlay nor the CPU patches."""
    context: Any = multiprocessing.context
    fork = context._concrete_contexts["fork"]
    override(context, "_concrete_contexts", dict.fromkeys(context._concrete_contexts, fork))
    override(context._default_context, "_default_context", fork)
    override(context._default_context, "_actual_context", None)
