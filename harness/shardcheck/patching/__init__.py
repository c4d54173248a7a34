"""The only way in which shardcheck changes a library.

Every patch is entered in `APPLIED`, and raises `BadInput` if its target is gone: after a rename
upstream, a patch that did nothing could turn into a pass. Only `temporarily` can be undone, so
the rest belongs in a rank or a dry run, which are thrown away.

[Note: The order of patches]
A later patch wraps an earlier one, and so sees a call first. A rank applies them in this order:

1. The device (`launch/rank.py`, `programs/program.py`): FSDP on gloo, on the CPU or on shared GPUs,
   and the `on_shared_gpus` and `when_configuring` integrations.
2. The oracles: the reference hollows FSDP out, and applies the `in_reference` integrations.
3. The recorder's hooks. They wrap the hollow FSDP, and so report the same events in both runs.
4. The program (`programs/script/program.py`): the file overlay, the trackers, the size limit and
   `--shrink`, the process group, the `in_script` integrations, fake CUDA and its integrations, the
   config, random draws, `mp.spawn`. So a script's arguments have been converted by the time that
   the recorder and FSDP see them.

Patches that wait for an import keep this order among themselves. A wrapper that needs to know who
called it asks `caller`, which does not depend on how many others lie around it.
"""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from shardcheck.patching.aliases import Alias, aliases_of, index_aliases, rebind
from shardcheck.patching.user_code import module_of, stack
from shardcheck.patching.versions import changed_api

Function = Callable[..., Any]
# The classes of these modules keep functions of `os` as attributes and as default arguments.
_EARLY_BINDERS = ("glob", "pathlib", "tempfile")


class Patch(NamedTuple):
    target: str
    file: str
    line: int
    """Where shardcheck asked for it."""


APPLIED: set[Patch] = set()
_wrappers: set[CodeType | None] = set()
_kernel_libraries: list[object] = []


def register_patch(owner: Any, name: str, *, is_new: bool = False) -> None:
    target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if not (is_new or hasattr(owner, name)):
        raise changed_api(f"{target} is gone")
    site = next(frame for frame in stack() if not module_of(frame).startswith(__name__))
    APPLIED.add(Patch(target, site.f_code.co_filename, site.f_lineno))


def override(owner: Any, name: str, value: object, *, is_new: bool = False) -> None:
    """Sets an attribute. With `is_new`, the library need not have one of that name."""
    register_patch(owner, name, is_new=is_new)
    setattr(owner, name, value)


def override_builtin(owner: type, name: str, value: object) -> None:
    """`override` for a class that is written in C, on which `setattr` refuses."""
    register_patch(owner, name)
    (members,) = gc.get_referents(vars(owner))
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))  # It clears the method cache.


def patch(owner: Any, name: str, wrapper: Function) -> None:
    """Puts `wrapper` around a function or method of any kind, keeping its kind."""
    register_patch(owner, name)
    member = vars(owner).get(name)
    if isinstance(member, classmethod | staticmethod):
        setattr(owner, name, type(member)(around(member.__func__, wrapper)))
    else:
        setattr(owner, name, around(getattr(owner, name), wrapper))


def patched(owner: Any, name: str) -> Callable[[Function], Function]:
    """`patch` as a decorator. The decorated function gets the original first."""

    def apply(wrapper: Function) -> Function:
        patch(owner, name, wrapper)
        return wrapper

    return apply


def temporarily(owner: Any, name: str, wrapper: Function) -> contextlib.ExitStack:
    """`patch`, until the end of the `with` block."""
    restore = contextlib.ExitStack()
    restore.callback(setattr, owner, name, vars(owner).get(name, getattr(owner, name, None)))
    patch(owner, name, wrapper)
    return restore


def override_kernel(operator: Any, dispatch_key: str, kernel: Function, **options: Any) -> None:
    """Gives an operator of torch's dispatcher, such as `torch.ops.aten.dropout`, a kernel."""
    import torch

    register_patch(operator, "default")
    library = torch.library.Library(operator.default.namespace, "IMPL")
    _kernel_libraries.append(library)  # The kernel lasts as long as this object.
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced.
        library.impl(operator.default, kernel, dispatch_key, **options)


def patch_everywhere(owner: Any, name: str, wrapper: Function) -> None:
    """`patch`, also where a module has done `from owner import name`."""
    register_patch(owner, name)
    override_everywhere({(owner, name): around(getattr(owner, name), wrapper)})


def override_everywhere(values: Mapping[tuple[Any, str], Any], spare: Collection[str] = ()) -> None:
    """`override` for each (owner, name), and for every module's own name for the same object."""
    index_aliases()
    by_id = {}
    for (owner, name), value in values.items():
        register_patch(owner, name)
        by_id[id(getattr(owner, name))] = value
    for owner, name in values:
        original = getattr(owner, name)
        # A plain `patch` may have put another function there since the module was indexed.
        own = [Alias(owner.__name__, vars(owner), name)] if isinstance(owner, ModuleType) else []
        for alias in (*aliases_of(original), *own) if id(original) in by_id else ():
            if alias.module not in spare:
                rebind(alias, by_id[id(original)])
    for module in filter(None, map(sys.modules.get, _EARLY_BINDERS)):
        for owner in [value for value in vars(module).values() if isinstance(value, type)]:
            _replace_in_class(owner, by_id)


def _replace_in_class(owner: type, by_id: Mapping[int, Any]) -> None:
    for name, member in list(vars(owner).items()):
        if isinstance(member, staticmethod) and id(member.__func__) in by_id:
            setattr(owner, name, staticmethod(by_id[id(member.__func__)]))
        elif isinstance(member, FunctionType) and member.__defaults__:
            member.__defaults__ = tuple(by_id.get(id(each), each) for each in member.__defaults__)


def around(function: Function, wrapper: Function) -> Function:
    """A stand-in for `function` that calls `wrapper(function, *args, **kwargs)`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    _wrappers.update(getattr(each, "__code__", None) for each in (call, wrapper))
    return call


def caller(start: FrameType) -> FrameType:
    """The first frame, from `start` outwards, that belongs to no wrapper."""
    frame = start
    while frame.f_code in _wrappers and frame.f_back:
        frame = frame.f_back
    return frame


def converting(position: int, keyword: str, convert: Function) -> Function:
    """A wrapper that converts one argument, if it is given."""

    def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = convert(kwargs[keyword])
        elif 0 <= position < len(args):
            args = (*args[:position], convert(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return wrapper


def returning(value: object) -> Function:
    return lambda *_args, **_kwargs: value


def when_imported(name: str, action: Callable[..., None], *args: object) -> None:
    """Calls `action(module, *args)`: now if the module is imported, or else as soon as it is."""
    if name in sys.modules:
        action(sys.modules[name], *args)
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, lambda module: action(module, *args)))


class _ImportWatcher:
    """A meta-path finder that lets the others find the module, and patches its loader."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            patch(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Function, module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name:
            self._action(module)
