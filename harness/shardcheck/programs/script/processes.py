"""Makes a script's own launch code use the ranks and the process group that already exist."""

import io
import multiprocessing.context
import multiprocessing.spawn
import os
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import BackendConfig

from shardcheck.errors import BadInput, Refuse
from shardcheck.launch import groups
from shardcheck.patching import (
    Function,
    converting,
    override,
    patch,
    patch_everywhere,
    patched,
    returning,
)


class OtherWorldSize(BadInput):
    """The script spawns another number of processes than the check has ranks."""

    ranks: int


class DefaultGroup:
    """The default process group, which the rank has initialised before the script starts.

    `on_join` is called whenever the script asks for the group. `on_nccl` is called when the script
    asks for NCCL and gets gloo.
    """

    def __init__(self, on_join: Callable[[], None], on_nccl: Callable[[], None]) -> None:
        self._is_joined = False
        self._on_join, self._on_nccl = on_join, on_nccl
        self._process, self.has_nccl = os.getpid(), "nccl" in dist.get_backend()

    def hide_until_joined(self) -> None:
        """Makes the group look uninitialised until the script initialises it."""
        patch_everywhere(dist, "init_process_group", self._init)
        patch_everywhere(dist, "destroy_process_group", self._destroy)
        patch_everywhere(dist, "new_group", converting(2, "backend", self._available_backend))
        override(dist, "is_initialized", lambda: self._is_joined)
        patch(DeviceMesh, "__init__", self.joining)

    def joining(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for a function that initialises the default group if there is none."""
        self._join()
        return real(*args, **kwargs)

    def _available_backend(self, backend: Any) -> Any:
        if self.has_nccl or "nccl" not in str(backend).lower():
            return backend
        self._on_nccl()
        return "gloo"

    def _init(self, _real: Function, backend: Any = None, *_args: Any, **_kwargs: Any) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "shardcheck cannot follow ranks that a script starts one by one. "
                "Start them with torch.multiprocessing.spawn, or leave that to a launcher."
            )
        self._available_backend(backend)  # Only to call `on_nccl`.
        if self.has_nccl and not self._is_joined and _carries_cpu_tensors(backend):
            groups.remake_default_group(groups.NCCL_AND_GLOO)
        self._join()

    def _destroy(self, real: Function, group: Any = None) -> None:
        # The default group stays, because shardcheck itself still uses it.
        if group not in (None, dist.group.WORLD):
            real(group)

    def _join(self) -> None:
        self._is_joined = True
        self._on_join()


def _carries_cpu_tensors(backend: str | None) -> bool:
    config = BackendConfig(dist.Backend(backend or dist.Backend.UNDEFINED))
    return "cpu" in config.get_device_backend_map()


def spawn_in_place(
    on_spawn: Callable[[], None], become_child: Callable[[], None], refuse: Refuse
) -> None:
    """Makes `mp.spawn` call its function in this rank, with the arguments that rank 0 passed.

    `become_child` does what a freshly spawned interpreter would do before it calls the function.
    """

    def start(
        _real: Function,
        fn: Function,
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        ranks = dist.get_world_size()
        if nprocs != ranks:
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
            fn, args = arguments.unpickle()
        fn(dist.get_rank(), *args)
        return None if join else SimpleNamespace(join=returning(True))

    patch_everywhere(torch.multiprocessing, "start_processes", start)


class _SpawnArguments(pickle.Pickler):
    """Pickles the function and arguments of `mp.spawn`, and broadcasts rank 0's to all ranks.

    Objects of `multiprocessing`, such as queues and locks, cannot be pickled outside a real spawn.
    Each rank keeps its own, and puts them back when it unpickles.
    """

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

    def unpickle(self) -> Any:
        kept = self._kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: int) -> object:
                return kept[pid]

        return Unpickler(io.BytesIO(self._data[0])).load()


def fork_all_children() -> None:
    """Makes every start method fork: a spawned worker would lack the overlay and fake CUDA."""
    context: Any = multiprocessing.context
    fork = context._concrete_contexts["fork"]
    override(context, "_concrete_contexts", dict.fromkeys(context._concrete_contexts, fork))
    override(context._default_context, "_default_context", fork)
    override(context._default_context, "_actual_context", None)


def note_spawned_children(note: Callable[[str], None]) -> None:
    """On a GPU a child may need CUDA, and so cannot be forked in place of being spawned."""

    @patched(multiprocessing.spawn, "get_preparation_data")
    def prepare(original: Function, name: str) -> Any:
        note("Spawned workers see no file that the script wrote, unless --device is cpu.")
        return original(name)
