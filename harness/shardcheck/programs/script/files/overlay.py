"""Changes to files, made in a run's own layer. A real file is copied there before it is edited."""

import errno
import fcntl
import os
import posix
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardcheck.programs.script.files.view import AnyPath, Place, View, is_under, os_error, path_of

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHUNK_BYTES = 1 << 20


class Overlay:
    """Paths under `own`, and those for which `is_shared` holds, are changed for real."""

    def __init__(self, folder: Path, own: Path, is_shared: Callable[[Place], bool]) -> None:
        self._own, self._is_shared = str(own), is_shared
        self._thread = threading.local()
        self.use_layer(folder)

    def use_layer(self, folder: Path) -> None:
        """From now on, see and add to the changes that are kept in `folder`."""
        self.view, self._folder = View(folder), str(folder)

    def open(self, path: AnyPath, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> int:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (exclusive or flags & os.O_NOFOLLOW)
        place = self.view.find(path, dir_fd, follow)
        if _is_special(place) or not flags & _WRITING:
            return posix.open(place.source, flags, mode)
        with self._exclusive():
            place = self.view.find(path, dir_fd, follow)
            if exclusive and place.mode:
                raise os_error(errno.EEXIST, path)
            return posix.open(self._writable(place, keep=not flags & os.O_TRUNC), flags, mode)

    def for_editing(self, path: AnyPath, dir_fd: int | None = None, follow: bool = True) -> str:
        """Where to change the file at `path`, which holds what it held."""
        with self._exclusive():
            return self._writable(self.view.find(path, dir_fd, follow), keep=True)

    def for_editing_open(self, descriptor: int) -> int | str | None:
        """Where to change an open file's mode, owner, times or attributes.

        None for a real file that the run has since deleted or moved: its path now names another.
        """
        if not self._reads_real_file(descriptor):
            return descriptor
        with self._exclusive():
            try:
                place = self.view.find(path_of(descriptor), follow=False)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return self._writable(place, keep=True) if place.real_mode else None

    def _reads_real_file(self, descriptor: int) -> bool:
        # `open` has already sent a descriptor that can write to where changes belong.
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            return False
        status = posix.fstat(descriptor)
        has_path = status.st_nlink and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR)
        return bool(has_path) and not is_under(path_of(descriptor), self._own)

    def for_saving(self, path: AnyPath) -> str:
        """Where to save a model. Not even a download cache is shared for that."""
        with self._exclusive():
            place = self.view.find(path)
            if _is_special(place) or is_under(place.path, self._own):
                return self._writable(place, keep=False)
            return self._copy_up(place, keep=False)

    @contextmanager
    def creating(self, path: AnyPath, dir_fd: int | None) -> Iterator[str]:
        """Where to make a folder, link or pipe at `path`, which must be free."""
        with self._exclusive():
            place = self.view.find(path, dir_fd, follow=False)
            if place.mode:
                raise os_error(errno.EEXIST, path)
            yield self._writable(place, keep=False)

    def link(self, source: Place, path: AnyPath, dir_fd: int | None) -> None:
        with self.creating(path, dir_fd) as target:
            # A hard link to a real file would let a write through.
            is_real = self._changes_for_real(source) and not is_under(target, self._folder)
            posix.link(source.path if is_real else self._copy_up(source, keep=True), target)

    def remove(self, path: AnyPath, dir_fd: int | None, folder: bool) -> None:
        with self._exclusive():
            place = self.view.find(path, dir_fd, follow=False)
            self._require_removable(place, folder)
            if place.copy_mode:
                (posix.rmdir if folder else posix.unlink)(place.copy)
            self._drop_real(place)

    def rename(self, old: AnyPath, new: AnyPath, old_fd: int | None, new_fd: int | None) -> None:
        with self._exclusive():
            source = self.view.find(old, old_fd, follow=False)
            target = self.view.find(new, new_fd, follow=False)
            if not source.mode:
                raise os_error(errno.ENOENT, old)
            if self._changes_for_real(source) and self._changes_for_real(target):
                posix.rename(source.path, target.path)
            elif source.path != target.path:
                self._move(source, target)

    def _move(self, source: Place, target: Place) -> None:
        if is_under(target.path, source.path):
            raise os_error(errno.EINVAL, source.path)
        if target.mode:
            self._require_removable(target, source.is_folder)
        self._copy_tree_up(source)
        self._mirror(target.parent)
        posix.rename(source.copy, target.copy)
        for place in (source, target):
            if place.real_mode:
                self.view.hide(place)

    def _require_removable(self, place: Place, folder: bool) -> None:
        if not place.mode:
            raise os_error(errno.ENOENT, place.path)
        if place.is_folder != folder:
            raise os_error(errno.ENOTDIR if folder else errno.EISDIR, place.path)
        if folder and self.view.entries(place):
            raise os_error(errno.ENOTEMPTY, place.path)

    def _drop_real(self, place: Place) -> None:
        if not place.real_mode:
            return
        if self._changes_for_real(place):
            (posix.rmdir if place.is_folder else posix.unlink)(place.path)
        else:
            self._mirror(place.parent)
            self.view.hide(place)

    def _changes_for_real(self, place: Place) -> bool:
        if place.copy_mode or not (place.parent and place.parent.real_mode):
            return False
        if not place.real_mode and self.view.is_hidden(place):
            return False
        return is_under(place.path, self._own) or self._is_shared(place)

    def _writable(self, place: Place, keep: bool) -> str:
        if _is_special(place):
            return place.source
        return place.path if self._changes_for_real(place) else self._copy_up(place, keep)

    def _copy_up(self, place: Place, keep: bool) -> str:
        self._mirror(place if place.is_folder else place.parent)
        if place.real_mode and not place.copy_mode:
            if stat.S_ISLNK(place.mode):
                posix.symlink(posix.readlink(place.path), place.copy)
            elif stat.S_ISREG(place.mode):
                self._copy_file(place, keep)
        return place.copy

    def _copy_tree_up(self, place: Place) -> None:
        self._copy_up(place, keep=True)
        if place.is_folder:
            for entry in self.view.entries(place):
                self._copy_tree_up(self.view.child(place, entry.name))

    def _copy_file(self, place: Place, keep: bool) -> None:
        # Readers take no lock, so the copy appears all at once.
        partial = f"{self._folder}/partial"
        with open(partial, "wb", opener=posix.open) as copy:
            if keep:
                with open(place.path, "rb", opener=posix.open) as real:
                    while chunk := real.read(_CHUNK_BYTES):
                        copy.write(chunk)
        _copy_attributes(place.path, partial)
        status = posix.stat(place.path)
        posix.chmod(partial, stat.S_IMODE(status.st_mode))
        posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        posix.rename(partial, place.copy)

    def _mirror(self, folder: Place | None) -> None:
        if folder is not None and not folder.copy_mode:
            self._mirror(folder.parent)
            with suppress(FileExistsError):
                posix.mkdir(folder.copy)
                _copy_attributes(folder.path, folder.copy)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """One change at a time, over all threads and ranks. A finaliser may enter it again."""
        if getattr(self._thread, "holds_lock", False):
            yield
            return
        lock = posix.open(self._folder, os.O_RDONLY)
        self._thread.holds_lock = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(lock, fcntl.LOCK_UN)
            posix.close(lock)
            self._thread.holds_lock = False


def _copy_attributes(real: str, copy: str) -> None:
    """The user's extended attributes, where the system and both file systems have them."""
    if not hasattr(posix, "listxattr"):
        return
    with suppress(OSError):
        for name in posix.listxattr(real):
            if name.startswith("user."):
                posix.setxattr(copy, name, posix.getxattr(real, name))


def _is_special(place: Place) -> bool:
    """A device, pipe or socket: writing to it changes no file."""
    return stat.S_IFMT(place.mode) in (stat.S_IFCHR, stat.S_IFIFO, stat.S_IFSOCK)
