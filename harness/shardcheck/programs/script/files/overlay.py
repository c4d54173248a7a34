"""Changes to files, made in a run's own layer. A real file is copied there before it is edited."""

import errno
import fcntl
import os
import posix
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardcheck.patching import Function
from shardcheck.programs.script.files.view import (
    AnyPath,
    Node,
    View,
    descriptor_path,
    is_under,
    os_error,
)

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHUNK_BYTES = 1 << 20
_CLOCK_TICK = 0.005


class Overlay:
    """Makes changes in the layer in `folder`, and leaves the real files as they are.

    There are two exceptions, which are changed for real: paths under shardcheck's `own` folder, and
    those for which `is_shared` is true.
    """

    def __init__(self, folder: Path, own: Path, is_shared: Callable[[Node], bool]) -> None:
        self._own, self._is_shared = str(own), is_shared
        self._thread = threading.local()
        self.use_layer(folder)

    def use_layer(self, folder: Path) -> None:
        """From now on, see and add to the changes that are kept in `folder`."""
        self.view, self.folder = View(folder), str(folder)

    def copy_layer(self, target: str) -> None:
        """Makes `target` a layer with the changes that have been made so far."""
        posix.mkdir(target)
        with self.exclusive():
            for part in ("files", "hidden"):
                _copy_tree(f"{self.folder}/{part}", f"{target}/{part}")

    def open(self, path: AnyPath, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> int:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (exclusive or flags & os.O_NOFOLLOW)
        node = self.view.find(path, dir_fd, follow)
        if _is_special(node) or not flags & _WRITING:
            return posix.open(node.source, flags, mode)
        with self.exclusive():
            node = self.view.find(path, dir_fd, follow)
            if exclusive and node.mode:
                raise os_error(errno.EEXIST, path)
            return posix.open(self._writable(node, keep=not flags & os.O_TRUNC), flags, mode)

    def for_native_code(self) -> list[Function]:
        """Converters for reading, editing and saving. They pass buffers and open files through."""

        def on_paths(locate: Function) -> Function:
            return lambda value: locate(value) if isinstance(value, str | os.PathLike) else value

        reading = on_paths(lambda path: self.view.find(path).source)
        return [reading, on_paths(self.for_editing), on_paths(self.for_saving)]

    def for_editing(self, path: AnyPath, dir_fd: int | None = None, follow: bool = True) -> str:
        """The path at which to edit the file at `path`. The file there has the same contents."""
        with self.exclusive():
            return self._writable(self.view.find(path, dir_fd, follow), keep=True)

    def for_editing_open(self, descriptor: int) -> int | str | None:
        """The descriptor or path through which to change an open file's metadata.

        Returns None for a real file that the run has deleted or moved since it was opened, because
        the old path may now name another file.
        """
        if not self._reads_real_file(descriptor):
            return descriptor
        with self.exclusive():
            try:
                node = self.view.find(descriptor_path(descriptor), follow=False)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return self._writable(node, keep=True) if node.real_mode else None

    def _reads_real_file(self, descriptor: int) -> bool:
        # A writable descriptor came from `self.open`, so it already refers to the right file.
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            return False
        status = posix.fstat(descriptor)
        has_path = status.st_nlink and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR)
        return bool(has_path) and not is_under(descriptor_path(descriptor), self._own)

    def for_saving(self, path: AnyPath) -> str:
        """The path at which to save a model. Even in a download cache, this is in the layer."""
        with self.exclusive():
            node = self.view.find(path)
            if _is_special(node) or is_under(node.path, self._own):
                return self._writable(node, keep=False)
            return self._copy_up(node, keep=False)

    @contextmanager
    def creating(self, path: AnyPath, dir_fd: int | None) -> Iterator[str]:
        """Yields the path at which to make a folder, link or pipe. `path` must not exist yet."""
        with self.exclusive():
            node = self.view.find(path, dir_fd, follow=False)
            if node.mode:
                raise os_error(errno.EEXIST, path)
            yield self._writable(node, keep=False)

    def link(self, source: Node, path: AnyPath, dir_fd: int | None) -> None:
        with self.creating(path, dir_fd) as target:
            # A write to a hard link would change the real file, so link to a copy of that file.
            is_real = self._changes_for_real(source) and not is_under(target, self.folder)
            posix.link(source.path if is_real else self._copy_up(source, keep=True), target)

    def remove(self, path: AnyPath, dir_fd: int | None, folder: bool) -> None:
        with self.exclusive():
            node = self.view.find(path, dir_fd, follow=False)
            self._require_removable(node, folder)
            if node.copy_mode:
                (posix.rmdir if folder else posix.unlink)(node.copy)
            self._drop_real(node)

    def rename(self, old: AnyPath, new: AnyPath, old_fd: int | None, new_fd: int | None) -> None:
        with self.exclusive():
            source = self.view.find(old, old_fd, follow=False)
            target = self.view.find(new, new_fd, follow=False)
            if not source.mode:
                raise os_error(errno.ENOENT, old)
            if self._changes_for_real(source) and self._changes_for_real(target):
                posix.rename(source.path, target.path)
            elif source.path != target.path:
                self._move(source, target)

    def _move(self, source: Node, target: Node) -> None:
        if is_under(target.path, source.path):
            raise os_error(errno.EINVAL, source.path)
        if target.mode:
            self._require_removable(target, source.is_folder)
        self._copy_tree_up(source)
        self._mirror(target.parent)
        posix.rename(source.copy, target.copy)
        for node in (source, target):
            if node.real_mode:
                self.view.hide(node)

    def _require_removable(self, node: Node, folder: bool) -> None:
        if not node.mode:
            raise os_error(errno.ENOENT, node.path)
        if node.is_folder != folder:
            raise os_error(errno.ENOTDIR if folder else errno.EISDIR, node.path)
        if folder and self.view.entries(node):
            raise os_error(errno.ENOTEMPTY, node.path)

    def _drop_real(self, node: Node) -> None:
        if not node.real_mode:
            return
        if self._changes_for_real(node):
            (posix.rmdir if node.is_folder else posix.unlink)(node.path)
        else:
            self._mirror(node.parent)
            self.view.hide(node)

    def _changes_for_real(self, node: Node) -> bool:
        if node.copy_mode or not (node.parent and node.parent.real_mode):
            return False
        if not node.real_mode and self.view.is_hidden(node):
            return False
        return is_under(node.path, self._own) or self._is_shared(node)

    def _writable(self, node: Node, keep: bool) -> str:
        """The path to write to. `keep` says whether a copy needs the real file's contents."""
        if _is_special(node):
            return node.source
        return node.path if self._changes_for_real(node) else self._copy_up(node, keep)

    def _copy_up(self, node: Node, keep: bool) -> str:
        """Copies the real file, if there is one, into the layer, and returns the copy's path."""
        self._mirror(node if node.is_folder else node.parent)
        if node.real_mode and not node.copy_mode:
            if stat.S_ISLNK(node.mode):
                posix.symlink(posix.readlink(node.path), node.copy)
            elif stat.S_ISREG(node.mode):
                self._copy_file(node, keep)
        return node.copy

    def _copy_tree_up(self, node: Node) -> None:
        self._copy_up(node, keep=True)
        if node.is_folder:
            for entry in self.view.entries(node):
                self._copy_tree_up(self.view.child(node, entry.name))

    def _copy_file(self, node: Node, keep: bool) -> None:
        # Readers take no lock, so the copy is made under another name and renamed atomically.
        partial = f"{self.folder}/partial"
        with open(partial, "wb", opener=posix.open) as copy:
            if keep:
                with open(node.path, "rb", opener=posix.open) as real:
                    while chunk := real.read(_CHUNK_BYTES):
                        copy.write(chunk)
        _copy_attributes(node.path, partial)
        status = posix.stat(node.path)
        posix.chmod(partial, stat.S_IMODE(status.st_mode))
        posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        posix.rename(partial, node.copy)

    def _mirror(self, folder: Node | None) -> None:
        """Creates `folder` and its parents in the layer, without their contents."""
        if folder is not None and not folder.copy_mode:
            self._mirror(folder.parent)
            with suppress(FileExistsError):
                posix.mkdir(folder.copy)
                _copy_attributes(folder.path, folder.copy)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Locks out other threads and ranks. Re-entrant, because a `__del__` may change a file."""
        if getattr(self._thread, "holds_lock", False):
            yield
            return
        lock = posix.open(self.folder, os.O_RDONLY)
        self._thread.holds_lock = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            # Closing would not release the lock if a fork has meanwhile inherited the descriptor.
            fcntl.flock(lock, fcntl.LOCK_UN)
            posix.close(lock)
            self._thread.holds_lock = False


def _copy_tree(source: str, target: str) -> None:
    """`shutil` would take the layer's paths for those that they stand for."""
    status = posix.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        posix.symlink(posix.readlink(source), target)
        return
    if stat.S_ISDIR(status.st_mode):
        posix.mkdir(target)
        # A script may find its latest checkpoint by `getctime`, which only the order can keep.
        entries = sorted(
            posix.scandir(source), key=lambda e: e.stat(follow_symlinks=False).st_ctime_ns
        )
        for entry in entries:
            _copy_tree(entry.path, f"{target}/{entry.name}")
            time.sleep(_CLOCK_TICK if len(entries) in range(2, 100) else 0)
    elif stat.S_ISREG(status.st_mode):
        with (
            open(source, "rb", opener=posix.open) as old,
            open(target, "wb", opener=posix.open) as new,
        ):
            shutil.copyfileobj(old, new)
    else:
        return
    posix.chmod(target, stat.S_IMODE(status.st_mode))
    posix.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_attributes(real: str, copy: str) -> None:
    """Copies the `user.` extended attributes, if the OS and both file systems support them."""
    if not hasattr(posix, "listxattr"):
        return
    with suppress(OSError):
        for name in posix.listxattr(real):
            if name.startswith("user."):
                posix.setxattr(copy, name, posix.getxattr(real, name))


def _is_special(node: Node) -> bool:
    """A device, pipe or socket: writing to it changes no file."""
    return stat.S_IFMT(node.mode) in (stat.S_IFCHR, stat.S_IFIFO, stat.S_IFSOCK)
