"""Files that must be real: temporary ones, and shared libraries. `integrations` has the rest."""

import copy
import ctypes
import os
import tempfile
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

from shardcheck.patching import (
    Function,
    converting,
    patch,
)
from shardcheck.programs.script.files.overlay import Overlay


def keep_temporary_files_in(folder: Path) -> None:
    """New temporary files must be real, since sockets and child programs use them.

    `gettempdir()` stays as it was, for a script may keep its data under it.
    """
    tempfile.gettempdir()
    os.environ["TMPDIR"] = str(folder)

    def sanitize(function: Function, prefix: Any, suffix: Any, parent: Any) -> Any:
        prefix, suffix, chosen, kind = function(prefix, suffix, parent)
        own = os.fsencode(folder) if kind is bytes else str(folder)
        return prefix, suffix, own if parent is None else chosen, kind

    patch(tempfile, "_sanitize_params", sanitize)


def redirect_dynamic_loader(overlay: Overlay) -> None:
    """Triton writes a compiled module into its cache, and then loads it by that path."""

    def create_module(create: Function, loader: Any, spec: ModuleSpec) -> Any:
        located = copy.copy(spec)
        located.origin = locate(spec.origin)
        return create(loader, located)

    def locate(name: Any) -> Any:
        # A name without a slash is for the loader to search, and a real file keeps its name.
        if name is None or "/" not in str(name) or not Path(name).exists():
            return name
        place = overlay.view.find(name)
        return place.source if place.copy_mode else name

    patch(ExtensionFileLoader, "create_module", create_module)
    patch(ctypes.CDLL, "__init__", converting(1, "name", locate))
