"""The three occasions on which a library can be patched."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from shardcheck.patching import Function, when_imported

Context = TypeVar("Context")
Patcher = Callable[[Any, Context], None]


class Hook(Generic[Context]):
    """`@hook("a.b")` registers a function that takes the module `a.b` and the context."""

    def __init__(self) -> None:
        self._patchers: list[tuple[str, Patcher[Context]]] = []

    def __call__(self, *modules: str) -> Callable[[Patcher[Context]], Patcher[Context]]:
        def register(patcher: Patcher[Context]) -> Patcher[Context]:
            for module in modules:
                self._patchers.append((module, patcher))
            return patcher

        return register

    def apply(self, context: Context) -> None:
        """Runs each function once its module is imported. This cannot be undone."""

        def run(patcher: Patcher[Context], module: Any) -> None:
            patcher(module, context)

        for name, patcher in self._patchers:
            when_imported(name, functools.partial(run, patcher))


@dataclass(frozen=True)
class ScriptRank:
    """What a patch can know of the rank in which a script runs."""

    has_gpu: bool
    has_nccl: bool
    for_reading: Function
    """These three convert a path for native code, which cannot see the file overlay."""
    for_editing: Function
    for_saving: Function
    joining_group: Function
    """A wrapper for a function that would make the default process group if there were none."""


class FakeCuda(Protocol):
    """Converts the devices that a program names. `fake_cuda.devices.DeviceMap` is one."""

    def __call__(self, device: Any) -> Any: ...
    def mapping(self, devices: Any) -> Any: ...


in_script = Hook[ScriptRank]()
"""In every rank of `shardcheck run`."""
on_fake_cuda = Hook[FakeCuda]()
"""Wherever a CPU poses as a GPU: for a script, and in a dry run."""
in_reference = Hook[None]()
"""In the run whose FSDP is hollowed out."""
