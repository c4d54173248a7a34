"""Pickles a user's functions and classes for another process."""

import importlib
import io
import marshal
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, Generic, TypeVar

import cloudpickle

from shardcheck.errors import BadInput

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

T = TypeVar("T")

_recipes: dict[int, tuple[object, Callable[[], object]]] = {}


class Deferred(Generic[T]):
    """A value that the other process unpickles only in `get`, once it can report a failure."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._pickled: bytes | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"_pickled": self._pickled or dumps(self._value)}

    def get(self) -> T:
        if self._pickled is None:
            return self._value
        try:
            value: T = pickle.loads(self._pickled)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(
                f"The scenario cannot be loaded in a new process: {type(error).__name__}: {error}.",
                "make sure that the modules it uses can be imported, and do nothing when they are.",
            ) from None
        return value


def pickle_as(value: object, recipe: Callable[[], object]) -> None:
    """From now on, another process gets `value` by calling `recipe`."""
    _recipes[id(value)] = value, recipe


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Carries by value whatever the other process could not import by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []
        self._seen = set(cloudpickle.list_registry_pickle_by_value())

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in _recipes:
            return _recipes[id(obj)][1], ()
        if isinstance(obj, types.CodeType):
            # cloudpickle drops the file's name, and a finding would have no line to point at.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.FunctionType | type | types.ModuleType):
            name = obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__
            if name not in self._seen and (module := sys.modules.get(name)) is not None:
                self._seen.add(name)
                if module.__name__ == name and _needs_value(module):
                    cloudpickle.register_pickle_by_value(module)
                    self.by_value.append(module)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            # cloudpickle knows only plain modules, and `torch.backends.cudnn` is not one.
            return importlib.import_module, (obj.__name__,)
        return super().reducer_override(obj)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            f"The scenario cannot be sent to the ranks: {error}.",
            "create open files, locks and the like inside its functions, not around them.",
        ) from None
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _needs_value(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or file.startswith(_INSTALLED) or module.__name__.partition(".")[0] == "shardcheck":
        return False
    # Importing a test module again would run its collection-time code in every launch.
    if type(getattr(module, "__loader__", None)).__name__ == "AssertionRewritingHook":
        return True
    spec = _find_afresh(module.__name__)
    return spec is None or spec.origin != file


def _find_afresh(name: str) -> ModuleSpec | None:
    """Where an import would find `name` if `sys.modules` were empty."""
    package, search_path = name.rpartition(".")[0], None
    if package:
        parent = _find_afresh(package)
        if parent is None or parent.submodule_search_locations is None:
            return None
        search_path = list(parent.submodule_search_locations)
    specs = (finder.find_spec(name, search_path) for finder in sys.meta_path)
    return next(filter(None, specs), None)
