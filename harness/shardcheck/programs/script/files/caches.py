"""The download caches, which a check shares with the user's real runs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardcheck.data.libraries import LIBRARIES
from shardcheck.patching.user_code import is_called_from
from shardcheck.programs.script.files.view import Place, is_under

_MODEL_FILES = frozenset({"blobs", "snapshots"})


class Caches:
    def __init__(self) -> None:
        # A "cache" that holds the user's project is not safe to write in.
        project = os.path.realpath(Path.cwd())
        folders = [os.path.realpath(Path(folder).expanduser()) for folder in _cache_folders()]
        self.folders = [folder for folder in folders if not is_under(project, folder)]
        for folder in self.folders:
            with suppress(OSError):
                Path(folder).mkdir(parents=True, exist_ok=True)

    def shares(self, place: Place) -> bool:
        """A script may add to a cache, but only its library changes what is there."""
        for folder in self.folders:
            if is_under(place.path, folder):
                is_model = _MODEL_FILES.intersection(place.path[len(folder) :].split("/"))
                return not (place.mode or is_model) or _is_called_by_a_keeper()
        return False


def _cache_folders() -> Iterator[str]:
    for library in LIBRARIES.values():
        with suppress(ImportError):  # It is not installed.
            yield from library.cache_folders()


def _is_called_by_a_keeper() -> bool:
    return any(is_called_from(*library.cache_keepers) for library in LIBRARIES.values())
