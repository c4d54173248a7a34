"""The one rule for what is the user's code, and ways to find it on the stack."""

import functools
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType

from shardcheck.data.finding import Location
from shardcheck.data.libraries import LIBRARIES, library_of

OUR_FOLDER = f"{sys.modules['shardcheck'].__path__[0]}{os.sep}"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_claimed: list[str] = []


def claim_for_user(path: Path) -> None:
    """The script that is run, or the package that `-m` names, is the user's even if installed."""
    _claimed.append(f"{path}{os.sep}" if path.is_dir() else str(path))
    is_users.cache_clear()


@functools.cache
def is_users(file: str) -> bool:
    """Whether a source file is neither installed, nor a framework's, nor ours."""
    if file.startswith(("<", OUR_FOLDER, *_framework_folders())):
        return file in _claimed
    if file.startswith(tuple(_claimed)):
        return True
    return not (_is_installed(file) or file.startswith(_STANDARD_LIBRARY))


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _framework_folders() -> Iterator[str]:
    for library in LIBRARIES.values():
        if library.is_framework:
            yield from folders_of(library.package)


def folders_of(package: str) -> tuple[str, ...]:
    """Where a package's source is, wherever it is installed; nowhere if it is not imported."""
    return tuple(f"{each}{os.sep}" for each in getattr(sys.modules.get(package), "__path__", ()))


def users_modules(but: Collection[str] = ()) -> list[str]:
    """The files of those that have been imported."""
    modules = (sys.modules.get(name) for name in list(sys.modules) if name not in but)
    namespaces = (vars(module) for module in modules if type(module) is ModuleType)
    files = (namespace.get("__file__") for namespace in namespaces)
    return [file for file in files if isinstance(file, str) and is_users(file)]


def runs_users_code(frame: FrameType) -> bool:
    # Code from `exec` has no file of its own, and belongs to the module whose globals it uses.
    return is_users(frame.f_globals.get("__file__") or frame.f_code.co_filename)


def sees_stand_ins(frame: FrameType) -> bool:
    """Whether this code is shown the pretend GPU, and the reference's imitation of DTensors.

    The user's code is, and so is an installed training framework. Not so torch, and the libraries
    that would answer with a kernel: they know how to work on a CPU, and with plain tensors.
    """
    file = frame.f_globals.get("__file__") or frame.f_code.co_filename
    module = frame.f_globals.get("__name__", "")
    if is_users(file):
        # The package that `-m` names counts as the user's, and may be such a library.
        return not (_is_installed(file) and library_of(module).sees_the_cpu)
    if not _is_installed_framework(file, module):
        return False
    # transformers imports optional libraries to probe them, and they must find no GPU either.
    importing = (each for each in stack() if each.f_code.co_name == "<module>")
    return not any(library_of(module_of(each)).sees_the_cpu for each in importing)


@functools.cache
def _is_installed_framework(file: str, module: str) -> bool:
    if file.startswith(OUR_FOLDER) or library_of(module).sees_the_cpu:
        return False
    is_third_party = _is_installed(file) or library_of(module).is_framework
    return is_third_party and not _has_native_code(module.partition(".")[0])


@functools.cache
def _has_native_code(package: str) -> bool:
    return any(any(Path(folder).rglob("*.so")) for folder in folders_of(package))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def stack() -> Iterator[FrameType]:
    """This thread's frames, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_called_from(*prefixes: str) -> bool:
    """Whether a module whose name has one of these prefixes is on the stack."""
    return any(module_of(frame).startswith(prefixes) for frame in stack())


def innermost_user_line(innermost_first: Iterable[tuple[str, int | None]]) -> Location | None:
    for file, line in innermost_first:
        if is_users(file):
            return Location(_shortened(file), line or 0)
    return None


def current_user_line() -> Location | None:
    return innermost_user_line((frame.f_code.co_filename, frame.f_lineno) for frame in stack())


def user_lines() -> tuple[Location, ...]:
    """Every line of the user's code on the stack, the innermost first."""
    frames = (frame for frame in stack() if is_users(frame.f_code.co_filename))
    return tuple(Location(_shortened(each.f_code.co_filename), each.f_lineno) for each in frames)


@functools.cache
def _shortened(file: str) -> str:
    return str(relative_to_cwd(Path(file)))


def relative_to_cwd(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
