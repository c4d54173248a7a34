"""The file system as one run sees it: its own changes, laid over the real files.

This works like Linux's overlayfs. A run's layer is a folder that holds `files/`, where each written
file lies under its absolute path, and `hidden/`, with a mark (a whiteout) for each real path that
was deleted. A mark hides the whole real tree under its path, and is never removed. All state is on
disk, so the ranks of a run share it.

This module calls `posix` directly, because the functions of `os` are redirected to this module.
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
class Node:
    """A path, and what exists at that path among the real files and in the run's layer."""

    path: str
    """Absolute, and with no symlink among its parent folders."""
    copy: str
    """Where the run's layer keeps its version of the file, whether or not there is one yet."""
    real_mode: int
    """The `st_mode` of the real file, or 0 if there is none or the run has deleted it."""
    copy_mode: int
    """The `st_mode` of the copy, or 0 if there is none."""
    parent: "Node | None" = None

    @property
    def mode(self) -> int:
        return self.copy_mode or self.real_mode

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def source(self) -> str:
        """The path to read from: the copy if there is one, unless it is of a real folder."""
        is_real = self.real_mode and (self.is_folder or not self.copy_mode)
        return self.path if is_real else self.copy


class View:
    """Looks paths up in the real files and in the layer that is kept in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._files, self._hidden = str(folder / "files"), str(folder / "hidden")
        for layer in (self._files, self._hidden):
            Path(layer).mkdir(parents=True, exist_ok=True)
        self._root = Node("/", self._files, stat.S_IFDIR, stat.S_IFDIR)

    def find(self, path: AnyPath, dir_fd: int | None = None, follow: bool = True) -> Node:
        """Resolves `path` as the kernel would if the run's changes had been made for real."""
        pending = self.absolute(path, dir_fd).split("/")[::-1]
        here, links = self._root, 0
        while pending:
            name = pending.pop()
            if name in ("", "."):
                continue
            if not here.is_folder:
                raise os_error(errno.ENOTDIR if here.mode else errno.ENOENT, path)
            node = (here.parent or here) if name == ".." else self.child(here, name)
            if node.path in _KERNEL_FOLDERS:
                # Symlinks here lead to pipes and sockets, so the kernel must resolve them.
                whole = "/".join([node.path, *reversed(pending)])
                return Node(whole, whole, stat.S_IFCHR, 0)
            if not (stat.S_ISLNK(node.mode) and (follow or pending)):
                here = node
                continue
            links += 1
            if links > _MAX_LINKS:
                raise os_error(errno.ELOOP, path)
            target = posix.readlink(node.source)
            pending += target.split("/")[::-1]
            here = self._root if target.startswith("/") else here
        return here

    def child(self, folder: Node, name: str) -> Node:
        path = f"{folder.path.rstrip('/')}/{name}"
        copy = self._files + path
        # A folder is created in the layer before anything in it is changed. So in a folder without
        # a copy there are no marks or copies to look for, and one `lstat` is enough.
        touched = bool(folder.copy_mode)
        visible = folder.real_mode and not (touched and _mode(self._mark(path)))
        return Node(path, copy, visible and _mode(path), _mode(copy) if touched else 0, folder)

    def entries(self, folder: Node) -> list[os.DirEntry[str]]:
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

    def hide(self, node: Node) -> None:
        """Marks the real file or folder as deleted."""
        posix.close(posix.open(self._mark(node.path), os.O_WRONLY | os.O_CREAT, 0o600))

    def is_hidden(self, node: Node) -> bool:
        return bool(_mode(self._mark(node.path)))

    def working_folder(self) -> str:
        return self._unmirror(posix.getcwd())

    def absolute(self, path: AnyPath, dir_fd: int | None = None) -> str:
        text = os.fsdecode(path)
        if not text:
            raise os_error(errno.ENOENT, path)
        if not text.startswith("/"):
            text = f"{posix.getcwd() if dir_fd is None else descriptor_path(dir_fd)}/{text}"
        return self._unmirror(text)

    def _unmirror(self, path: str) -> str:
        """Turns the path of a copy back into the path that the script knows."""
        return (path.removeprefix(self._files) or "/") if is_under(path, self._files) else path

    def _mark(self, path: str) -> str:
        return f"{self._hidden}/{_digest(path)}"


def descriptor_path(descriptor: int) -> str:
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
