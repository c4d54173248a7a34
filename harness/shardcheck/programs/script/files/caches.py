"""The download caches, which a check shares with the user's real runs."""

from dataclasses import dataclass

from shardcheck.data.libraries import LIBRARIES
from shardcheck.patching.user_code import is_called_from
from shardcheck.programs.script.files.view import Node, is_under

_MODEL_FILES = frozenset({"blobs", "snapshots"})
"""The folders of the Hugging Face cache that hold a model's files."""


@dataclass(frozen=True)
class Caches:
    """Decides which changes bypass the overlay, so that a download need not be repeated."""

    folders: list[str]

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
