"""Has the Linux kernel refuse the writes that the overlay cannot see.

Those are the writes of native code and of child programs. The restriction needs no privilege,
holds for the calling thread and all that it starts, and cannot be lifted.
https://docs.kernel.org/userspace-api/landlock.html
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# System call numbers and flags, from <linux/landlock.h> and <linux/prctl.h>.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_OLDEST_VERSION = 3  # Linux 6.2, the first that covers truncation
_WRITE_FILE = 1 << 1
_REMOVE_MAKE_MOVE_AND_TRUNCATE = 0b111_1111_1111 << 4
_CHANGES = _WRITE_FILE | _REMOVE_MAKE_MOVE_AND_TRUNCATE


def is_available() -> bool:
    if sys.platform != "linux":
        return False
    return _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _OLDEST_VERSION


def allow_writes_only_under(folders: Iterable[str]) -> None:
    handled = struct.pack("=Q", _CHANGES)
    ruleset = _checked(_syscall(_CREATE_RULESET, handled, len(handled), 0))
    try:
        for folder in filter(os.path.isdir, folders):
            _allow(ruleset, folder)
        _checked(_libc().prctl(*map(ctypes.c_long, (_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0))))
        _checked(_syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, folder: str) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        rule = struct.pack("=Qi", _CHANGES, handle)
        _checked(_syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
    finally:
        os.close(handle)


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _syscall(*arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return int(_libc().syscall(*words))


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Landlock: {os.strerror(code)}")
    return result
