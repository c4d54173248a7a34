"""What to say when a library is untested or broken, or its private API has moved."""

import sys
import traceback
from types import ModuleType

from packaging.version import Version

from shardcheck.data.libraries import LIBRARIES, library_of
from shardcheck.errors import BadInput, reason_of
from shardcheck.patching.user_code import OUR_FOLDER, is_users


def untested_versions() -> str:
    """A note, or nothing if each library that is in use has a tested version."""
    untested = []
    for name, library in LIBRARIES.items():
        version = getattr(sys.modules.get(name), "__version__", None)
        if version and library.tested:
            oldest, newest = (Version(each).release for each in library.tested)
            if not oldest <= Version(str(version)).release[:2] <= newest:
                untested.append(f"{name} {version}")
    return f"shardcheck has not been tested with {' or '.join(untested)}." if untested else ""


def require_supported_torch() -> None:
    """pip is told no bound. What an older torch lacks would be blamed on the program."""
    version = getattr(sys.modules.get("torch"), "__version__", None)
    tested = LIBRARIES["torch"].tested
    if version and tested and Version(str(version)).release < Version(tested[0]).release:
        raise BadInput(
            f"shardcheck needs torch {tested[0]} or newer, and {version} is installed.",
            f"run the check in an environment with torch {' to '.join(tested)}.",
        )


def moved_api(error: BaseException) -> BadInput | None:
    """The message for an error that shardcheck met while reaching into a library, if it is one."""
    if broken := broken_install(error):
        return broken
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or not frames[-1].filename.startswith(OUR_FOLDER):
        return None
    if isinstance(error, ModuleNotFoundError) and error.name in LIBRARIES:
        cause = f"This check needs {error.name}, which is not installed."
        return BadInput(cause, f"pip install {error.name}.")
    if isinstance(error, ImportError):
        has_moved = library_of(error.name or "").tested is not None
    elif isinstance(error, AttributeError):
        # The stand-ins for CUDA and DTensor raise AttributeError on purpose.
        is_meant = frames[-1].name == "__getattr__" or (frames[-1].line or "").startswith("raise")
        has_moved = not is_meant and _is_of_a_library(error.obj)
    else:
        has_moved = isinstance(error, TypeError) and bool(untested_versions())
    return changed_api(str(error)) if has_moved else None


def broken_install(error: BaseException) -> BadInput | None:
    """The message for a library that failed while shardcheck, and not the user, imported it."""
    frames = traceback.extract_tb(error.__traceback__)
    if error.__cause__:  # A lazy module, such as transformers, raises an error of its own.
        frames += traceback.extract_tb(error.__cause__.__traceback__)
        error = error.__cause__
    importing = [each.filename for each in frames if each.name == "<module>"]
    importing = [file for file in importing if not file.startswith(OUR_FOLDER)]
    if not importing or frames[-1].filename.startswith(OUR_FOLDER):
        return None
    if any(is_users(each.filename) for each in frames):
        return None
    package = importing[-1].rpartition("-packages/")[2].partition("/")[0] or importing[-1]
    return BadInput(
        f"{package} is installed, but cannot be imported: {reason_of(error)}",
        f"install a {package} that matches your torch, or remove it if you do not use it.",
    )


def _is_of_a_library(owner: object) -> bool:
    if isinstance(owner, ModuleType):
        module = owner.__name__
    else:
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    return library_of(module).tested is not None


def changed_api(what: str) -> BadInput:
    ranges = []
    for name, library in LIBRARIES.items():
        if library.tested:
            ranges.append(f"{name} {' to '.join(library.tested)}")
    cause = f"A private API that shardcheck relies on has changed: {what}. {untested_versions()}"
    return BadInput(cause.strip(), f"use {', '.join(ranges)}.")
