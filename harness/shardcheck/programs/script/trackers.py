"""Keeps a checked script from reporting to experiment trackers."""

import importlib.machinery
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from shardcheck.data.libraries import LIBRARIES, library_of


def switch_off_trackers(project: Path) -> None:
    """A module in `project` is the user's own, even if it is named like a tracker."""
    for library in LIBRARIES.values():
        os.environ.update(library.script_environment)
    sys.meta_path.insert(0, _InertTrackers(project))


class _InertTrackers:
    """Imports an installed tracker as a module that accepts every call and does nothing."""

    def __init__(self, project: Path) -> None:
        self._project = project

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        package = name.partition(".")[0]
        if library_of(name).is_inert and (
            found := importlib.machinery.PathFinder.find_spec(package)
        ):
            origin = found.origin or str(self._project)
            if "-packages" in origin or not Path(origin).is_relative_to(self._project):
                return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        inert = MagicMock(name=module.__name__)
        vars(module).update(__getattr__=lambda name: getattr(inert, name))
