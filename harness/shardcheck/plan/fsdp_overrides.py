"""Changes the arguments that a user's own code passes to FSDP, to try another policy.

These monkey-patches cannot be undone, so they belong in a dry run's fork.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.patching import Function, override, patch

_Fsdp1 = fsdp.FullyShardedDataParallel
_bodies: list[Function] = []
"""The body of `fully_shard`, and then each patch around it."""


def compute_in(dtype: torch.dtype) -> None:
    """Sets `param_dtype` in the mixed-precision policy of every unit, in FSDP1 and FSDP2."""

    def shard(original: Function, module: Any, **options: Any) -> Any:
        policy = options.get("mp_policy") or fsdp.MixedPrecisionPolicy()
        options["mp_policy"] = dataclasses.replace(policy, param_dtype=dtype)
        return original(module, **options)

    def construct(original: Function, *args: Any, **kwargs: Any) -> None:
        options = inspect.signature(original).bind(*args, **kwargs).arguments
        policy = options.get("mixed_precision") or fsdp.MixedPrecision()
        options["mixed_precision"] = dataclasses.replace(policy, param_dtype=dtype)
        original(**options)

    _around_fully_shard(shard)
    patch(_Fsdp1, "__init__", construct)


def add_units(extra: Collection[nn.Module]) -> None:
    """Each of `extra` becomes a unit, with the settings of the unit that would have held it."""

    def shard(original: Function, module: Any, **options: Any) -> Any:
        for root in [module] if isinstance(module, nn.Module) else module:
            for _, _, child in _outermost(root, extra):
                fsdp.fully_shard(child, **options)
        return original(module, **options)

    def wrap_inside(root: nn.Module, options: dict[str, Any]) -> None:
        for parent, name, child in _outermost(root, extra):
            setattr(parent, name, _Fsdp1(child, **options))

    def construct(original: Function, *args: Any, **kwargs: Any) -> None:
        options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        del options["self"]
        if options.get("auto_wrap_policy") is None:
            wrap_inside(options.pop("module"), options)
        original(*args, **kwargs)

    def auto_wrap(original: Function, root: nn.Module, *args: Any) -> None:
        original(root, *args)  # First, as it refuses a model that already holds an FSDP module.
        # The only dict among `_auto_wrap`'s arguments holds the root's FSDP arguments.
        wrap_inside(root, next(each for each in args if isinstance(each, dict)))

    _around_fully_shard(shard)
    patch(_Fsdp1, "__init__", construct)
    patch(fsdp.fully_sharded_data_parallel, "_auto_wrap", auto_wrap)


def around_wrapping(
    before: Callable[[nn.Module], None], during: Callable[[], AbstractContextManager[None]]
) -> None:
    """Calls `before` with each module that FSDP is given, and runs FSDP inside `during()`.

    `before` may apply the other patches of this file, and they hold for that very call.
    """

    def shard(original: Function, module: Any, **options: Any) -> Any:
        outermost = _bodies[-1]
        before(module if isinstance(module, nn.Module) else module[0])
        if _bodies[-1] is not outermost:
            return _bodies[-1](module, **options)
        with during():
            return original(module, **options)

    def construct(original: Function, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        outermost = _Fsdp1.__init__
        before(module)
        if _Fsdp1.__init__ is not outermost:
            _Fsdp1.__init__(wrapper, module, *args, **kwargs)
            return
        with during():
            original(wrapper, module, *args, **kwargs)

    _around_fully_shard(shard)
    patch(_Fsdp1, "__init__", construct)


def _outermost(
    parent: nn.Module, wanted: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """The outermost `wanted` modules not yet inside a unit, each as (parent, name, module)."""
    for name, child in list(parent.named_children()):
        if is_fsdp_module(child):
            continue
        if child in wanted:
            yield parent, name, child
        else:
            yield from _outermost(child, wanted)


def _around_fully_shard(wrapper: Function) -> None:
    """Patches `fully_shard`, also for code that has already imported it by name.

    It replaces the function that the `@contract` decorator keeps in its closure, and only once,
    since a module's FSDP state is filed under that function.
    """
    if not _bodies:
        decorated: Any = fsdp.fully_shard
        cell = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
        _bodies.append(cell.cell_contents)

        @functools.wraps(_bodies[0])
        def body(*args: Any, **kwargs: Any) -> Any:
            return _bodies[-1](*args, **kwargs)

        override(cell, "cell_contents", body)
    _bodies.append(functools.partial(wrapper, _bodies[-1]))
