"""The occasions on which an integration can monkey-patch its library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from shardcheck.data.checkpoints import Format
from shardcheck.data.configuration import Change, Configured, Framework
from shardcheck.data.progress import Request
from shardcheck.patching import Function, when_imported

Context = TypeVar("Context")
Patcher = Callable[[Any, Context], None]


class Hook(Generic[Context]):
    """A list of patches that are applied together.

    `@hook("a.b")` registers a function, which is called with the module `a.b` and with the context
    that is given to `apply`.
    """

    def __init__(self) -> None:
        self._patchers: list[tuple[str, Patcher[Context]]] = []

    def __call__(self, *modules: str) -> Callable[[Patcher[Context]], Patcher[Context]]:
        def register(patcher: Patcher[Context]) -> Patcher[Context]:
            for module in modules:
                self._patchers.append((module, patcher))
            return patcher

        return register

    def apply(self, context: Context) -> None:
        """Runs each function as soon as its module is imported. The patches cannot be undone."""
        for name, patcher in self._patchers:
            when_imported(name, patcher, context)


@dataclass(frozen=True)
class ScriptRank:
    """What a patch can know of the rank in which a script runs."""

    has_gpu: bool
    has_nccl: bool
    for_reading: Function
    """Native code cannot see the file overlay. This converts a path to the one it must read."""
    for_editing: Function
    """Converts a path to that of a copy, with the same contents, which native code may change."""
    for_saving: Function
    """Converts a path to one at which native code may write a whole new file."""
    joining_group: Function
    """A wrapper for a function that initialises the default process group if there is none."""
    note: Callable[[str], None]
    """Adds a line to the notes of the report."""
    after_step: Callable[[], Request]
    """A framework's loop calls this on every rank, and does as it is asked."""
    save: Function
    """Takes a function that writes a file, the file's path and its `Format`, and calls that."""

    def saving(self, position: int, keyword: str, kind: Format) -> Function:
        """A wrapper for a function that saves tensors, and takes the path as that argument."""

        def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            path = args[position] if position < len(args) else kwargs.get(keyword)
            return self.save(lambda: function(*args, **kwargs), path, kind)

        return wrapper


@dataclass(frozen=True)
class Configuring:
    """Learns which framework configures FSDP, and gives it the change that is being tried."""

    emit: Callable[[object], None]
    change: Change | None

    def values_for(self, framework: Framework, is_of_fsdp: bool = True) -> Mapping[str, object]:
        if is_of_fsdp:
            self.emit(Configured(framework))
        change = self.change
        is_meant = change and (change.framework, change.is_of_fsdp) == (framework, is_of_fsdp)
        return change.values if change and is_meant else {}


class FakeCuda(Protocol):
    """The interface of `fake_cuda.devices.DeviceMap`, whose own module would import torch."""

    def __call__(self, device: Any) -> Any: ...
    def mapping(self, devices: Any) -> Any: ...
    @property
    def note(self) -> Callable[[str], None]: ...


in_script = Hook[ScriptRank]()
"""Applied in every rank of `shardcheck run`."""
when_configuring = Hook[Configuring]()
"""Applied in every rank that trains, be it a script's or a scenario's."""
on_fake_cuda = Hook[FakeCuda]()
"""Applied wherever a CPU poses as a GPU: in a rank without a GPU, and in a dry run."""
on_shared_gpus = Hook[FakeCuda]()
"""Applied in every rank when there are fewer GPUs than ranks, so that `cuda:N` may not exist."""
in_reference = Hook[None]()
"""Applied in the reference run, where FSDP's API works but shards nothing."""
