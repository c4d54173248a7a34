"""Notices the variables that a script sets for libraries that it has yet to import.

See [Note: Variables that are read on import].
"""

import builtins
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from shardcheck.launch.import_variables import (
    FORK_SAFETY,
    ImportAgain,
    Variables,
    declared_readers,
    readers_so_far,
)
from shardcheck.launch.protocol import current_job
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import module_of, stack

_NOT_LIBRARIES = sys.stdlib_module_names | {"__main__", "shardcheck"}


def watch_variables(rank: Rank, note: Callable[[str], None]) -> None:
    """To be called just before the script starts."""
    for name, callers_value in current_job.replaced_variables.items():
        note(f"The script sets {name} before its imports; set it in the shell to save a restart.")
        # The script must find what it found the first time: it may append, or call `setdefault`.
        if callers_value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = callers_value
    watcher = _Watcher(rank, note)
    patch(type(os.environ), "__setitem__", watcher.change)
    patch(type(os.environ), "__delitem__", watcher.change)


class _Watcher:
    def __init__(self, rank: Rank, note: Callable[[str], None]) -> None:
        self._rank, self._note = rank, note
        self._readers, self._at_import = readers_so_far(), os.environ.copy()
        self._preloaded = {name.partition(".")[0] for name in sys.modules} - _NOT_LIBRARIES
        self._settled = {*current_job.replaced_variables, *FORK_SAFETY, "PATH", "TMPDIR"}
        self._settled.update(rank.placement.environment(rank.index))
        # The variables that count, and whether each still waits for an import.
        self._changed: dict[str, bool] = {}

    def change(self, real: Function, environment: object, name: str, *value: str) -> None:
        real(environment, name, *value)
        if environment is os.environ and self._rank.is_this_process and self._counts(name):
            self._await_import(name)

    def _counts(self, name: str) -> bool:
        """Whether a library that has read the variable would do so only now in a real run."""
        if name in self._settled or os.environ.get(name) == self._at_import.get(name):
            return False
        if name.startswith("TORCHELASTIC_"):  # A job would take these for a real torchrun's.
            return False
        if not self._rank.placement.gpus and ("CUDA" in name or "NCCL" in name):
            return False
        if _setter() in (*self._preloaded, "shardcheck"):
            return False
        readers = {*self._readers.get(name, ()), *declared_readers(name)} & self._preloaded
        return bool(readers) and not _script_has_imported(readers)

    def _await_import(self, name: str) -> None:
        """The script may set more variables first, and each restart takes seconds."""
        if not self._changed:
            patch(builtins, "__import__", self._import)
        self._changed[name] = True

    def _import(self, real: Function, name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] in self._preloaded and any(self._changed.values()):
            names = [each for each, is_pending in self._changed.items() if is_pending]
            self._changed.update(dict.fromkeys(names, False))
            self._restart_with({each: os.environ.get(each) for each in names})
        return real(name, *args, **kwargs)

    def _restart_with(self, values: Variables) -> None:
        variables = {}
        for name, value in values.items():
            if value == self._at_import.get(name):  # The change has been undone.
                continue
            if self._rank.placement.cluster or str(current_job.scratch) in (value or ""):
                self._note(f"The script sets {name} too late for a check; set it in the shell.")
            else:
                variables[name] = value
        if variables:
            error = ImportAgain(f"The script sets {', '.join(variables)}.", "set it in the shell.")
            error.variables = variables
            self._rank.end(error)


def _setter() -> str:
    """The package whose code is changing a variable."""
    for frame in stack():
        package = module_of(frame).partition(".")[0]
        is_patch = module_of(frame) in (__name__, "shardcheck.patching", stack.__module__)
        if not (is_patch or package in sys.stdlib_module_names):
            return package
    return ""


def _script_has_imported(packages: Collection[str]) -> bool:
    """Whether the code that is running has imported all of `packages`, directly or not.

    `sys.modules` cannot tell, since they are preloaded. So this follows what modules refer to.
    """
    missing, seen = set(packages), set[str]()
    pending = []
    for frame in stack():
        if module_of(frame).partition(".")[0] not in _NOT_LIBRARIES - {"__main__"}:
            pending.append(module_of(frame))
    for name in pending:  # The loop appends to `pending`.
        missing.discard(name.partition(".")[0])
        if not missing:
            return True
        new = set(_modules_used_by(name)) - seen
        seen |= new
        pending += [each for each in new if each.partition(".")[0] not in _NOT_LIBRARIES]
    return False


def _modules_used_by(name: str) -> Iterator[str]:
    if name not in sys.modules:
        return
    yield name.rpartition(".")[0]
    for value in list(getattr(sys.modules[name], "__dict__", {}).values()):
        # `isinstance` would ask the value for its `__class__`, which wakes up lazy objects.
        if issubclass(type(value), ModuleType):
            yield str(object.__getattribute__(value, "__dict__").get("__name__"))
        elif issubclass(type(value), type | FunctionType):
            yield str(getattr(value, "__module__", ""))
