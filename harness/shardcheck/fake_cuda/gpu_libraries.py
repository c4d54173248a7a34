"""Lets a program import libraries that need a GPU, and gives it plain torch for their kernels.

An integration lists a library's `plain_versions`. Where the library imports, they replace its own.
Where it does not, the program gets a placeholder that has them, and whose other names can be
imported but not called.
"""

import builtins
import dis
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NoReturn

from shardcheck.data.libraries import LIBRARIES, Library, library_of
from shardcheck.errors import NeedsGpu
from shardcheck.patching import Function, around, override, override_everywhere, when_imported
from shardcheck.patching.user_code import stack


def replace_gpu_libraries(note: Callable[[str], None]) -> None:
    """Applies to the rest of this process."""
    for library in LIBRARIES.values():
        for module in {name.rpartition(".")[0] for name in library.plain_versions}:
            when_imported(module, _replace_in, library, note)
    stand_in_for_missing_libraries(note)


def stand_in_for_missing_libraries(note: Callable[[str], None]) -> None:
    real_import = builtins.__import__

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
        return Placeholder(name if fromlist else library.package, _load(library, note))

    override(builtins, "__import__", import_or_stand_in)


def _replace_in(module: Any, library: Library, note: Callable[[str], None]) -> None:
    replacements = {}
    for name, plain in _load(library, note).items():
        owner, _, attribute = name.rpartition(".")
        # Versions differ in which kernels they have.
        if owner == module.__name__ and attribute in vars(module):
            replacements[module, attribute] = plain
    override_everywhere(replacements)


def _load(library: Library, note: Callable[[str], None]) -> dict[str, Any]:
    """The plain versions by the names that they replace. Each is noted when it is first called."""

    def noting(plain: Function, /, *args: Any, **kwargs: Any) -> Any:
        note(f"Kernels of {library.package} ran as plain torch.")
        return plain(*args, **kwargs)

    loaded: dict[str, Any] = {}
    for name, own_name in library.plain_versions.items():
        plain = pkgutil.resolve_name(f"shardcheck.fake_cuda.plain.{own_name}")
        if isinstance(plain, type):
            # A subclass for each name, since wrap policies choose modules by their class's name.
            members = {"__init__": around(plain.__init__, noting)}  # type: ignore[misc]
            loaded[name] = type(name.rpartition(".")[2], (plain,), members)
        else:
            loaded[name] = around(plain, noting)
    return loaded


def _would_stop_the_program() -> bool:
    """Whether the failed import is a statement, and no import under way is inside a `try`.

    A program that catches the error has a fallback of its own, which is better than ours.
    """
    importing = [frame for frame in stack() if _is_importing(frame)]
    if sys._getframe(2) not in importing:
        return False
    for frame in importing:
        handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
        if any(handler.start <= frame.f_lasti < handler.end for handler in handlers):
            return False
    return True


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
        if not library_of(self._name).defines_kernels or self._name.endswith("[grid]"):
            self._refuse()
        return self

    def __getitem__(self, grid: object) -> "Placeholder":
        return Placeholder(f"{self._name}[grid]", self._plain_versions)

    def __mro_entries__(self, bases: tuple[type, ...]) -> tuple[type, ...]:
        return (type(self._name, (), {"__init__": lambda *_, **__: self._refuse()}),)

    def __or__(self, other: object) -> "Placeholder":
        return self

    __ror__ = __or__

    def _refuse(self) -> NoReturn:
        raise NeedsGpu(f"{self._name} needs a GPU.")
