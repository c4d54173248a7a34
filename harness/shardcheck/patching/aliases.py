"""Finds the modules that have a name of their own for a function or a class."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple


class Alias(NamedTuple):
    module: str
    namespace: dict[str, Any]
    name: str


_by_id: dict[int, list[Alias]] = defaultdict(list)
# For each module that has been indexed, its id and its number of names at that time.
_indexed: dict[str, tuple[int, int]] = {}
_last_seen = (0, 0)


def index_aliases() -> None:
    """After any import, reads the modules that are new or have grown.

    The warm server calls it too. A rank would otherwise read, and so copy, every module's pages.
    """
    global _last_seen
    if _last_seen == (_last_seen := (os.getpid(), len(sys.modules))):
        return
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if _indexed.get(name) != (mark := (id(module), len(namespace))):
                _indexed[name] = mark
                for key, value in list(namespace.items()):
                    if callable(value):
                        _by_id[id(value)].append(Alias(name, namespace, key))


def aliases_of(value: object) -> Iterator[Alias]:
    known = _by_id.get(id(value), ())
    yield from [each for each in known if each.namespace.get(each.name) is value]


def rebind(alias: Alias, value: object) -> None:
    alias.namespace[alias.name] = value
    _by_id[id(value)].append(alias)
