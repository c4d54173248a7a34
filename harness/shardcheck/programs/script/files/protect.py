"""Protects the user's files from the script that this process is about to run.

Python's file functions go through an overlay (`redirect.py`), and so do the shell's common tools
(`children.py`). Native code cannot see the overlay: `integrations` converts the paths that known
libraries are given, and Landlock has the kernel refuse any other write.
"""

import copy
import ctypes
import os
import sys
import tempfile
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

from shardcheck.data.libraries import LIBRARIES
from shardcheck.launch.protocol import current_job
from shardcheck.patching import Function, converting, patch
from shardcheck.programs.script.files import landlock
from shardcheck.programs.script.files.caches import Caches
from shardcheck.programs.script.files.children import redirect_children
from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.files.redirect import redirect_files
from shardcheck.programs.script.files.view import is_under

_DEVICES = ("/dev", "/proc")


def protect_files(layer: Path, own: Path) -> Overlay:
    """Sends all changes to files into `layer`, a folder inside shardcheck's `own` folder.

    This cannot be undone in this process.
    """
    caches = Caches(_cache_folders())
    temporary = layer / "t"  # Short and not resolved, as a Unix socket's path has a small limit.
    own, layer = own.resolve(), layer.resolve()
    overlay = Overlay(layer, own, caches.shares)
    temporary.mkdir(exist_ok=True)
    _keep_temporary_files_in(temporary)
    # ninja builds an extension in this folder, and as a child program it cannot see the overlay.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(own / "extensions")
    # The importer writes .pyc files without calling `open`, which would bypass the overlay.
    sys.dont_write_bytecode = True
    if landlock.is_available():
        landlock.allow_writes_only_under([str(own), *caches.folders, *_DEVICES])
    redirect_files(overlay)
    _redirect_dynamic_loader(overlay)
    redirect_children(overlay, own, caches)
    return overlay


def _cache_folders() -> list[str]:
    """The libraries' download caches, which this also creates."""
    found = []
    for library in LIBRARIES.values():
        with suppress(ImportError):  # The library is not installed.
            found += library.cache_folders()
    # A cache that the script chooses, as with HF_HOME, is a folder like any other.
    chosen = [_resolved(path) for path in map(os.getenv, current_job.replaced_variables) if path]
    folders = []
    for folder in map(_resolved, found):
        # A "cache" that holds the user's project is not safe to write in.
        holds_project = is_under(_resolved("."), folder)
        if not (holds_project or any(is_under(folder, path) for path in chosen)):
            folders.append(folder)
            with suppress(OSError):
                Path(folder).mkdir(parents=True, exist_ok=True)
    return folders


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def _keep_temporary_files_in(folder: Path) -> None:
    """Creates temporary files for real in `folder`, since sockets and child programs use them.

    `gettempdir()` keeps its old answer, because a script may read its data from there.
    """
    tempfile.gettempdir()  # Caches the answer, before TMPDIR changes.
    os.environ["TMPDIR"] = str(folder)

    def sanitize(function: Function, prefix: Any, suffix: Any, parent: Any) -> Any:
        prefix, suffix, chosen, kind = function(prefix, suffix, parent)
        own = os.fsencode(folder) if kind is bytes else str(folder)
        return prefix, suffix, own if parent is None else chosen, kind

    patch(tempfile, "_sanitize_params", sanitize)


def _redirect_dynamic_loader(overlay: Overlay) -> None:
    """Lets `dlopen` find shared libraries in the overlay, such as those that Triton compiles."""

    def create_module(create: Function, loader: Any, spec: ModuleSpec) -> Any:
        located = copy.copy(spec)
        located.origin = locate(spec.origin)
        return create(loader, located)

    def locate(name: Any) -> Any:
        # `dlopen` searches for a name that has no slash, so such a name is not a path.
        if name is None or "/" not in str(name) or not Path(name).exists():
            return name
        node = overlay.view.find(name)
        return node.source if node.copy_mode else name

    patch(ExtensionFileLoader, "create_module", create_module)
    patch(ctypes.CDLL, "__init__", converting(1, "name", locate))
