"""The file system as one run sees it: its own changes, laid over the real files.

A run's folder holds `files/`, which mirrors the absolute path of all that was written, and
`hidden/`, with a mark for each real path that was deleted. A mark hides the whole tree under
its path and is never taken back. All state is on disk, so the ranks of a run share it.

This module calls `posix` directly, because the functions of `os` are redirected to it.
"""

import errno
import fcntl
import hashlib
import os
import posix
import stat
import sys
from dataclasses import dataclass
from pathlib import Path

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_MAX_LINKS = 40
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")


@dataclass(frozen=True)
class Place:
    """An absolute path with no link above it. A mode is 0 where there is no such file."""

    path: str
    copy: str
    real_mode: int
    copy_mode: int
    parent: "Place | None" = None

    @property
    def mode(self) -> int:
        return self.copy_mode or self.real_mode

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def source(self) -> str:
        """Where to read it. A folder that is in both layers is the real one."""
        is_real = self.real_mode and (self.is_folder or not self.copy_mode)
        return self.path if is_real else self.copy


class View:
    def __init__(self, folder: Path) -> None:
        self._files, self._hidden = str(folder / "files"), str(folder / "hidden")
        for layer in (self._files, self._hidden):
            Path(layer).mkdir(parents=True, exist_ok=True)
        self._root = Place("/", self._files, stat.S_IFDIR, stat.S_IFDIR)

    def find(self, path: AnyPath, dir_fd: int | None = None, follow: bool = True) -> Place:
        """Resolves `path` as the kernel would, were the two layers one."""
        pending = self.absolute(path, dir_fd).split("/")[::-1]
        here, links = self._root, 0
        while pending:
            name = pending.pop()
            if name in ("", "."):
                continue
            if not here.is_folder:
                raise os_error(errno.ENOTDIR if here.mode else errno.ENOENT, path)
            place = (here.parent or here) if name == ".." else self.child(here, name)
            if place.path in _KERNEL_FOLDERS:
                # Their links lead to pipes and sockets, which have no path.
                whole = "/".join([place.path, *reversed(pending)])
                return Place(whole, whole, stat.S_IFCHR, 0)
            if not (stat.S_ISLNK(place.mode) and (follow or pending)):
                here = place
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise os_error(errno.ELOOP, path)
            target = posix.readlink(place.source)
            pending += target.split("/")[::-1]
            here = self._root if target.startswith("/") else here
        return here

    def child(self, folder: Place, name: str) -> Place:
        path = f"{folder.path.rstrip('/')}/{name}"
        copy = self._files + path
        # Whatever changes a folder first mirrors it, so most paths need one look.
        touched = bool(folder.copy_mode)
        visible = folder.real_mode and not (touched and _mode(self._mark(path)))
        return Place(path, copy, visible and _mode(path), _mode(copy) if touched else 0, folder)

    def entries(self, folder: Place) -> list[os.DirEntry[str]]:
        if not folder.copy_mode:
            return list(posix.scandir(folder.source))
        found = {}
        if folder.real_mode:
            marks = set(posix.listdir(self._hidden))
            for entry in posix.scandir(folder.path):
                if not (marks and _digest(entry.path) in marks):
                    found[entry.name] = entry
        found.update((entry.name, entry) for entry in posix.scandir(folder.copy))
        return list(found.values())

    def hide(self, place: Place) -> None:
        posix.close(posix.open(self._mark(place.path), os.O_WRONLY | os.O_CREAT, 0o600))

    def is_hidden(self, place: Place) -> bool:
        return bool(_mode(self._mark(place.path)))

    def working_folder(self) -> str:
        return self._unmirror(posix.getcwd())

    def absolute(self, path: AnyPath, dir_fd: int | None = None) -> str:
        text = os.fsdecode(path)
        if not text:
            raise os_error(errno.ENOENT, path)
        if not text.startswith("/"):
            text = f"{posix.getcwd() if dir_fd is None else path_of(dir_fd)}/{text}"
        return self._unmirror(text)

    def _unmirror(self, path: str) -> str:
        return (path.removeprefix(self._files) or "/") if is_under(path, self._files) else path

    def _mark(self, path: str) -> str:
        return f"{self._hidden}/{_digest(path)}"


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def os_error(code: int, path: AnyPath) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _digest(path: str) -> str:
    return hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()
