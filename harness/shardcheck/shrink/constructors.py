"""Shrinks the sizes that a script hands to a model's constructor, in a config or one by one.

A config is recognised by where it goes, so one that no module is built from is never changed.
"""

import functools
import inspect
from typing import Any

from torch import nn

from shardcheck.patching import Function, override, patch
from shardcheck.shrink.rules import ConfigDict
from shardcheck.shrink.shrinker import Changes, Shrinker

_MOST_LISTED = 12
_LONGEST_LISTED = 80


def shrink_constructors(shrinker: Shrinker) -> None:
    under_construction: list[nn.Module] = []
    watched: set[type] = set()

    def new(cls: type[nn.Module], /, *_args: Any, **_kwargs: Any) -> nn.Module:
        # Python looks `__init__` up after `__new__` has returned, so this patch is in time.
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if owner not in watched and not owner.__module__.startswith("torch."):
            watched.add(owner)
            patch(owner, "__init__", construct)
        return object.__new__(cls)

    def construct(init: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if shrinker.is_paused:
            init(module, *args, **kwargs)
            return
        call = _Call(init, args, kwargs)
        # The plain arguments of an inner module follow from sizes that its parent also uses.
        is_outermost = all(each is module for each in under_construction)
        changes: Changes = {}
        call.update(shrinker.tiny_arguments(module, call.arguments(), is_outermost, changes))
        if changes:
            shrinker.shrunk()
            shrinker.note(f"--shrink built {type(module).__name__} with {_listed(changes)}.")
        is_tiny = changes or any(map(shrinker.has_edited, call.arguments().values()))
        if is_tiny or isinstance(module, tuple(shrinker.module_classes)):
            with shrinker.paused():
                init(module, *call.args, **call.kwargs)
            if is_tiny:
                build = functools.partial(_build, type(module), init, args, kwargs)
                shrinker.full_sizes[module] = build
            return
        under_construction.append(module)
        try:
            init(module, *args, **kwargs)
        finally:
            under_construction.pop()

    override(nn.Module, "__new__", staticmethod(new))


def _build(cls: type[nn.Module], init: Function, args: Any, kwargs: ConfigDict) -> nn.Module:
    module = object.__new__(cls)
    init(module, *args, **kwargs)
    return module


def _listed(changes: Changes) -> str:
    """Leaves long values out, such as the lists that have an entry for each layer."""
    sizes = {name: change for name, change in changes.items() if name != "transformers_version"}
    told = [f"{name}={new} (was {old})" for name, (old, new) in sizes.items()]
    short = [each for each in told if len(each) <= _LONGEST_LISTED and "\n" not in each]
    shown = short[:_MOST_LISTED]
    if len(shown) < len(told):
        shown.append(f"other changed settings ({len(told) - len(shown)})")
    return ", ".join(shown)


class _Call:
    """The arguments of one call of a constructor, which can be read and set by name."""

    def __init__(self, init: Function, args: tuple[Any, ...], kwargs: ConfigDict) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        self._positions: dict[str, int] = {}
        self._defaults: ConfigDict = {}
        for position, parameter in enumerate(_parameters_after_self(init)):
            if position < len(args) and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                self._positions[parameter.name] = position
            elif parameter.default is not parameter.empty:
                self._defaults[parameter.name] = parameter.default
        for position in range(len(self._positions), len(args)):
            self._positions[f"args{position}"] = position

    def arguments(self) -> ConfigDict:
        by_position = {name: self.args[position] for name, position in self._positions.items()}
        return self._defaults | by_position | self.kwargs

    def update(self, arguments: ConfigDict) -> None:
        for name, value in arguments.items():
            if name in self._positions:
                self.args[self._positions[name]] = value
            else:
                self.kwargs[name] = value


@functools.cache
def _parameters_after_self(init: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(init).parameters.values())[1:]
    except ValueError:  # A class of a C++ extension has no signature.
        return []
