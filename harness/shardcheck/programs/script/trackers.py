"""Keeps a checked script from reporting to experiment trackers."""

import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from shardcheck.data.libraries import LIBRARIES, library_of


def switch_off_trackers(project: Path) -> None:
    """Disables the trackers, but not a module in `project` that merely has a tracker's name."""
    for library in LIBRARIES.values():
        os.environ.update(library.script_environment)
    sys.meta_path.insert(0, _InertTrackers(project))


class _InertTrackers(Loader):
    """Imports an installed tracker as a module that accepts every call and does nothing."""

    def __init__(self, project: Path) -> None:
        self._project = project

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        library = library_of(name)
        if library.is_inert and (found := PathFinder.find_spec(library.package)):
            # A folder without an `__init__.py` has no origin, and counts as the project's.
            origin = found.origin or str(self._project)
            if "-packages" in origin or not Path(origin).is_relative_to(self._project):
                return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        inert = MagicMock(name=module.__name__)
        vars(module).update(__getattr__=lambda name: getattr(inert, name))
