"""The download caches, which a check shares with the user's real runs."""

import os
from contextlib import suppress
from pathlib import Path

from shardcheck.data.libraries import LIBRARIES
from shardcheck.patching.user_code import is_called_from
from shardcheck.programs.script.files.view import Node, is_under

_MODEL_FILES = frozenset({"blobs", "snapshots"})
"""The folders of the Hugging Face cache that hold a model's files."""


class Caches:
    """Decides which changes bypass the overlay, so that a download need not be repeated."""

    def __init__(self) -> None:
        # A "cache" that holds the user's project is not safe to write in.
        project = os.path.realpath(Path.cwd())
        folders = []
        for library in LIBRARIES.values():
            with suppress(ImportError):  # The library is not installed.
                folders += library.cache_folders()
        folders = [os.path.realpath(Path(folder).expanduser()) for folder in folders]
        self.folders = [folder for folder in folders if not is_under(project, folder)]
        for folder in self.folders:
            with suppress(OSError):
                Path(folder).mkdir(parents=True, exist_ok=True)

    def shares(self, node: Node) -> bool:
        """Whether to change `node` for real.

        Any code may add a new file to a cache. Only the library that manages the cache may change
        an existing file, or add to a model's files.
        """
        for folder in self.folders:
            if is_under(node.path, folder):
                is_model = _MODEL_FILES.intersection(node.path[len(folder) :].split("/"))
                return not (node.mode or is_model) or _is_called_by_cache_library()
        return False


def _is_called_by_cache_library() -> bool:
    return any(is_called_from(*library.cache_keepers) for library in LIBRARIES.values())
