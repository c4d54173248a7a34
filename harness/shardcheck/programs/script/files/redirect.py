"""Sends `open` and the functions of `os` through an overlay.

pathlib, shutil, glob, tempfile, numpy and torch.distributed.checkpoint are built on those
functions, and so need no patches of their own.
"""

# ruff: noqa: PTH112, PTH113, PTH116, PTH118

import functools
import io
import os
import posix
from collections.abc import Iterator
from typing import Any, Self

from shardcheck.patching import Function, override_everywhere
from shardcheck.programs.script.files.overlay import Overlay
from shardcheck.programs.script.files.view import AnyPath, Node, View, descriptor_path

# Functions of `os`, by what they do to a path. The `_LINK_` ones do not follow a final symlink.
_READERS = ("stat", "access", "statvfs", "pathconf", "chdir", "getxattr", "listxattr")
_LINK_READERS = ("lstat", "readlink")
_EDITORS = ("chmod", "chown", "chflags", "utime", "truncate", "setxattr", "removexattr")
_LINK_EDITORS = ("lchmod", "lchown", "lchflags")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_TWO_PATHS = ("link", "rename", "replace", "symlink")

_open = io.open


def redirect_files(overlay: Overlay) -> None:
    calls = _Calls(overlay)
    by_name: dict[str, Function] = {
        "open": calls.open,
        "listdir": calls.listdir,
        "scandir": calls.scandir,
        "getcwd": lambda: overlay.view.working_folder(),
        "getcwdb": lambda: os.fsencode(overlay.view.working_folder()),
        "remove": calls.unlink,
        "unlink": calls.unlink,
        "rmdir": calls.rmdir,
        "rename": calls.rename,
        "replace": calls.rename,
        "link": calls.link,
        "symlink": calls.symlink,
        "fchmod": lambda fd, mode: calls.edit("chmod", True, fd, mode),
        "fchown": lambda fd, uid, gid: calls.edit("chown", True, fd, uid, gid),
    }
    for names, call, follow in (
        (_READERS, calls.read, True),
        (_LINK_READERS, calls.read, False),
        (_EDITORS, calls.edit, True),
        (_LINK_EDITORS, calls.edit, False),
    ):
        by_name |= {name: functools.partial(call, name, follow) for name in names}
    by_name |= {name: functools.partial(calls.create, name) for name in _CREATORS}
    redirected = {(io, "open"): _Redirected(_open, calls.open_file)}
    for name, call in by_name.items():
        if real := getattr(os, name, None):  # Each system has only some of these.
            redirected[os, name] = _Redirected(real, call)
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if real in supported:
                    supported.add(redirected[os, name])
    override_everywhere(redirected, spare=("posix", "_io", __name__))


class _Redirected:
    """Replaces a built-in function.

    This is an object and not a Python function, so that, like the built-in, it does not become a
    bound method when a class keeps it as an attribute.
    """

    def __init__(self, real: Function, call: Function) -> None:
        functools.update_wrapper(self, real)
        self._name, self._call = real.__name__, call
        self.__module__ = "io" if real is _open else "os"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except OSError as error:
            # The error must name the script's own path, and not the copy in the layer.
            if args and error.filename and isinstance(args[0], str | bytes | os.PathLike):
                error.filename = os.fspath(args[0])
                if self._name in _TWO_PATHS and len(args) > 1:
                    error.filename2 = os.fspath(args[1])
            raise

    def __reduce__(self) -> str:
        return self._name


class _Calls:
    """The signatures of `os`, on top of an overlay."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    @property
    def _view(self) -> View:
        return self._overlay.view

    def open(self, path: AnyPath, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        return self._overlay.open(path, flags, mode, dir_fd)

    def open_file(self, *args: Any, **kwargs: Any) -> Any:
        # With an opener, the file object's `name` stays the script's path. If the caller has an
        # opener of its own, that will call the redirected `os.open`.
        kwargs["opener"] = kwargs.get("opener") or functools.partial(self.open, mode=0o666)
        return _open(*args, **kwargs)

    def read(self, name: str, follow: bool, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            follow = kwargs.get("follow_symlinks", follow)
            source = self._view.find(path, kwargs.pop("dir_fd", None), follow).source
            path = os.fsencode(source) if isinstance(os.fspath(path), bytes) else source
        return getattr(posix, name)(path, *args, **kwargs)

    def edit(self, name: str, follow: bool, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            follow = kwargs.get("follow_symlinks", follow)
            path = self._overlay.for_editing(path, kwargs.pop("dir_fd", None), follow)
        elif name != "truncate":  # The kernel truncates only through a descriptor that can write.
            path = self._overlay.for_editing_open(path)
        return None if path is None else getattr(posix, name)(path, *args, **kwargs)

    def create(self, name: str, /, path: AnyPath, *args: Any, **kwargs: Any) -> None:
        with self._overlay.creating(path, kwargs.pop("dir_fd", None)) as target:
            getattr(posix, name)(target, *args, **kwargs)

    def symlink(
        self, src: AnyPath, dst: AnyPath, target_is_directory: bool = False, *, dir_fd: Any = None
    ) -> None:
        with self._overlay.creating(dst, dir_fd) as target:
            posix.symlink(src, target, target_is_directory)

    def link(self, src: AnyPath, dst: AnyPath, **kwargs: Any) -> None:
        source = self._view.find(src, kwargs.get("src_dir_fd"), kwargs.get("follow_symlinks", True))
        self._overlay.link(source, dst, kwargs.get("dst_dir_fd"))

    def unlink(self, path: AnyPath, *, dir_fd: Any = None) -> None:
        self._overlay.remove(path, dir_fd, folder=False)

    def rmdir(self, path: AnyPath, *, dir_fd: Any = None) -> None:
        self._overlay.remove(path, dir_fd, folder=True)

    def rename(
        self, src: AnyPath, dst: AnyPath, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        self._overlay.rename(src, dst, src_dir_fd, dst_dir_fd)

    def listdir(self, path: Any = None) -> list[Any]:
        return [entry.name for entry in self.scandir(path)]

    def scandir(self, path: Any = None) -> "_Listing":
        path = "." if path is None else path
        folder = self._view.find(descriptor_path(path) if isinstance(path, int) else path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        return _Listing([_Entry(entry, folder, prefix) for entry in self._view.entries(folder)])


class _Entry:
    """An `os.DirEntry` of a real file or a copy, whose `path` starts with the caller's `prefix`."""

    def __init__(self, entry: os.DirEntry[str], folder: Node, prefix: Any) -> None:
        self._entry, self._whole = entry, f"{folder.path}/{entry.name}"
        self.name: Any = os.fsencode(entry.name) if isinstance(prefix, bytes) else entry.name
        self.path: Any = os.path.join(prefix, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._entry.is_symlink():
            return follow_symlinks and os.path.isdir(self._whole)
        return self._entry.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self._entry.is_symlink():
            return follow_symlinks and os.path.isfile(self._whole)
        return self._entry.is_file()

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)


class _Listing(Iterator[_Entry]):
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
