"""Lets a program import libraries that need a GPU, and gives it plain torch for their kernels.

An integration lists a library's `plain_versions`. Where the library imports, they replace its own.
Where it does not, the program gets a placeholder that has them, and whose other names can be
imported but not called.
"""

import builtins
import dis
import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

from shardcheck.data.libraries import LIBRARIES, Library, library_of
from shardcheck.errors import NeedsGpu
from shardcheck.patching import Function, around, override, override_everywhere, when_imported
from shardcheck.patching.user_code import module_of, runs_users_code, stack

_note: Callable[[str], None]
"""A scenario's file is imported in the job, and its plain versions are then called in a rank."""


def replace_gpu_libraries(note: Callable[[str], None]) -> None:
    """Applies to the rest of this process."""
    stand_in_for_missing_libraries(note)
    for library in LIBRARIES.values():
        for module in {name.rpartition(".")[0] for name in library.plain_versions}:
            when_imported(module, _replace_in, library)


def stand_in_for_missing_libraries(note: Callable[[str], None]) -> None:
    global _note
    _note, real_import = note, builtins.__import__

    def import_or_stand_in(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        try:
            return real_import(name, globals, locals, fromlist, level)
        except ImportError:
            library = library_of(name)
            if level or not library.stand_in_version or not _would_stop_the_program():
                raise
        note(f"{library.package} cannot be imported here, so the program got a stand-in for it.")
        return Placeholder(name if fromlist else library.package, _load(library.package))

    override(builtins, "__import__", import_or_stand_in)


def _replace_in(module: Any, library: Library) -> None:
    replacements = {}
    for name, plain in _load(library.package).items():
        owner, _, attribute = name.rpartition(".")
        # Versions differ in which kernels they have.
        if owner == module.__name__ and attribute in vars(module):
            replacements[module, attribute] = plain
    override_everywhere(replacements)


@functools.cache
def _load(package: str) -> dict[str, Any]:
    """The plain versions by the names that they replace. Each is noted when it is first called."""

    def noting(plain: Function, /, *args: Any, **kwargs: Any) -> Any:
        _note(f"Kernels of {package} ran as plain torch.")
        return plain(*args, **kwargs)

    loaded: dict[str, Any] = {}
    for name, own_name in LIBRARIES[package].plain_versions.items():
        plain = pkgutil.resolve_name(f"shardcheck.fake_cuda.plain.{own_name}")
        if isinstance(plain, type):
            # A subclass for each name, since wrap policies choose modules by their class's name.
            members = {"__init__": around(plain.__init__, noting)}  # type: ignore[misc]
            loaded[name] = type(name.rpartition(".")[2], (plain,), members)
        else:
            loaded[name] = around(plain, noting)
    return loaded


def _would_stop_the_program() -> bool:
    """Whether the failed import is a statement, and nothing on the stack expects it to fail.

    A program that catches the error has a fallback of its own, which is better than ours.
    """
    importer = sys._getframe(2)
    # torch's compiler probes for Triton through this module, and catches the error further out.
    if not _is_importing(importer) or module_of(importer) == "torch.utils._triton":
        return False
    for frame in stack():
        names = frame.f_code.co_names
        expects = "ImportError" in names or "ModuleNotFoundError" in names
        is_callers = expects and runs_users_code(frame)
        if (_is_importing(frame) or is_callers) and _is_in_try(frame):
            return False
    return True


def _is_in_try(frame: FrameType) -> bool:
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(handler.start <= frame.f_lasti < handler.end for handler in handlers)


def _is_importing(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


class Placeholder:
    """A module, function or class of a library that is not there.

    It works as a decorator, an annotation and a base class, which is all that importing needs.
    """

    def __init__(self, name: str, plain_versions: Mapping[str, Any]) -> None:
        self._name, self._plain_versions = name, plain_versions

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__version__":
            return library_of(self._name).stand_in_version
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        name = f"{self._name}.{attribute}"
        # Packages export a kernel at several depths, so only its own name is compared.
        for replaced, plain in self._plain_versions.items():
            if replaced.rpartition(".")[2] == attribute:
                return plain
        return Placeholder(name, self._plain_versions)

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        has_data = any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
        if has_data or not library_of(self._name).defines_kernels:
            self._refuse()
        return self

    def __getitem__(self, grid: object) -> "Placeholder":
        return self

    def __mro_entries__(self, bases: tuple[type, ...]) -> tuple[type, ...]:
        return (type(self._name, (), {"__init__": lambda *_, **__: self._refuse()}),)

    def __or__(self, other: object) -> "Placeholder":
        return self

    __ror__ = __or__

    def _refuse(self) -> NoReturn:
        raise NeedsGpu(f"{self._name} needs a GPU.")
