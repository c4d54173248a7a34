"""Shows the user's code other attributes of a module than the libraries see."""

import dis
import sys
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

from shardcheck.patching import register_patch
from shardcheck.patching.user_code import sees_stand_ins


def show_to_users(
    module: ModuleType, attributes: Mapping[str, Any], on_use: Callable[[], None]
) -> None:
    """Code that `sees_stand_ins` gets these attributes of `module`, and other code the real."""
    register_patch(module, "__class__")
    members = {name: _UserOnlyAttribute(name, value, on_use) for name, value in attributes.items()}
    module.__class__ = type(type(module).__name__, (type(module),), members)


def stand_in(
    real: type, make: Callable[..., Any], passes_for_one: Callable[[Any], bool] = lambda _: False
) -> Any:
    """A class whose instances are those of `real`, made by `make`."""

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) or passes_for_one(instance)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    return Meta(real.__name__, (), {"__module__": real.__module__})


def _names_an_attribute(frame: FrameType) -> bool:
    """Whether its bytecode is a load or an import, rather than a call into pickle's C code."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("LOAD_", "IMPORT_"))


class _UserOnlyAttribute:
    def __init__(self, name: str, value: Any, on_use: Callable[[], None]) -> None:
        self._name, self._value, self._on_use = name, value, on_use

    def __get__(self, module: ModuleType, owner: type) -> Any:
        frame = sys._getframe(1)
        if sees_stand_ins(frame) and (
            _names_an_attribute(frame) or not isinstance(self._value, type)
        ):
            self._on_use()
            return self._value
        try:
            return vars(module)[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = value
