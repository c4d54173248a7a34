"""What a job keeps outside its processes: a private folder, and named shared memory."""

import _posixshmem
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardcheck.patching import Function, patch

# A socket's path has 104 bytes, of which a script's TMPDIR and multiprocessing add about 60.
_LONGEST_PATH = 36
_SHORT_FOLDER = Path("/tmp")
_SEGMENT_LIST = "shared-memory"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder in TMPDIR. If its path is too long for sockets, this is a short link to it."""
    with tempfile.TemporaryDirectory(prefix="shardcheck-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if len(os.fsencode(folder)) > _LONGEST_PATH:
            with contextlib.suppress(OSError):
                (_SHORT_FOLDER / folder.name).symlink_to(folder)
                folder = _SHORT_FOLDER / folder.name
        try:
            yield folder
        finally:
            remove_scratch(folder)


def remove_scratch(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in (folder / _SEGMENT_LIST).read_text().split():
            with contextlib.suppress(OSError):
                _posixshmem.shm_unlink(name)
    shutil.rmtree(folder.resolve(), ignore_errors=True)
    if folder.is_symlink():
        folder.unlink()


def keep_shared_memory_apart(job_folder: Path, run_folder: Path) -> None:
    """Gives the segments of `multiprocessing.shared_memory` names that belong to this run.

    Both runs can then create a segment of one name, and `remove_scratch` finds them all.
    """
    listing = os.open(job_folder / _SEGMENT_LIST, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def private(name: str) -> str:
        # macOS allows 31 characters.
        digest = hashlib.blake2b(os.fsencode(f"{run_folder}/{name}"), digest_size=9)
        return f"/shardcheck-{digest.hexdigest()}"

    def shm_open(original: Function, name: str, flags: int, **kwargs: Any) -> Any:
        if flags & os.O_CREAT:
            os.write(listing, f"{private(name)}\n".encode())
        try:
            return original(private(name), flags, **kwargs)
        except FileNotFoundError:
            return original(name, flags, **kwargs)  # Another program's segment.

    def shm_unlink(original: Function, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            original(private(name))

    patch(_posixshmem, "shm_open", shm_open)
    patch(_posixshmem, "shm_unlink", shm_unlink)
