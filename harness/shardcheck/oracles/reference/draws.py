"""Follows random numbers into the tensors that are made from them.

A shard gets other random numbers than the whole tensor does, so a tensor that was drawn rightly
differs between the runs. Only such a tensor may be taken over from the FSDP run.

A dispatch mode follows the numbers from storage to storage, which covers views, `.data` and flat
parameters alike. It would slow every operator down, so it is on only from a draw between two
passes until the next pass.
"""

import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.data.finding import Location
from shardcheck.fake_cuda.devices import patch_factory
from shardcheck.launch.groups import cpu_group
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import (
    innermost_user_line,
    is_called_from,
    is_users,
    module_of,
    stack,
)
from shardcheck.record.arrays import Array, as_array, digest
from shardcheck.record.autograd import in_backward
from shardcheck.record.modes import put_lowest
from shardcheck.record.operators import inner_tensors
from shardcheck.record.trees import tensors_in

_FUNCTIONS = (
    *("bernoulli", "multinomial", "normal", "poisson", "rand", "randint", "randn", "randperm"),
    *("rand_like", "randint_like", "randn_like"),
)
_METHODS = (
    *("bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_"),
    *("multinomial", "normal_", "random_", "uniform_"),
)
_MOST_GENERATORS = 8
_ELEMENTS_IN_A_DIGEST = 4096
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"})

Lines = tuple[tuple[str, int], ...]
"""The user's part of a call stack, the innermost line first."""
_Span = tuple[int, int]
"""The first byte of a tensor in its storage, and the one after its last."""


class Draw(NamedTuple):
    """One call that drew random numbers."""

    lines: Lines
    operator: str
    arguments: tuple[float, ...]
    """Those of the distribution, such as a standard deviation."""
    outcome: int
    """A digest of the numbers."""

    @property
    def location(self) -> Location | None:
        return innermost_user_line(self.lines)


DrawsByName = Mapping[str, frozenset[Draw]]


def of_all_ranks(draws: DrawsByName) -> DrawsByName:
    """Merges what the ranks have seen. It is a collective."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, draws, group=cpu_group())
    merged: dict[str, frozenset[Draw]] = {}
    for found in by_rank:
        merged |= {name: each | merged.get(name, frozenset()) for name, each in found.items()}
    return merged


def explain_a_difference(ours: frozenset[Draw], theirs: frozenset[Draw]) -> bool:
    """Whether both runs made a tensor by the same calls, and those gave other numbers.

    A flat parameter mixes the draws of its unit, so `theirs` may list more of them.
    """
    our_calls, their_calls = (
        {each._replace(outcome=0) for each in side} for side in (ours, theirs)
    )
    return our_calls <= their_calls and not ours <= theirs


class Draws(TorchDispatchMode):
    """Patches torch's random functions. `on_draw` is called before each draw between passes."""

    supports_higher_order_operators = True

    def __init__(self, rank: Rank, on_draw: Callable[[Lines], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rank, self._on_draw = rank, on_draw
        self.is_wanted = False
        """Whether the next draw starts the mode."""
        self.wants_buffers = False
        """Whether it does so at least for a draw that initialises no layer."""
        # For each storage, the draws that went into each span of it.
        self._drawn = WeakIdKeyDictionary()
        for name in _FUNCTIONS:
            patch_factory(name, self._draw)
        for name in _METHODS:
            patch(Tensor, name, self._draw)
        # The draws in the files that the program has saved, which it may load again.
        self._saved: frozenset[Draw] = frozenset()
        self._numpy = _NumpyDraws()
        for name in ("as_tensor", "from_numpy", "tensor"):
            patch_factory(name, self._convert)
        patch(torch, "save", self._save)
        patch(torch, "load", self._load)
        os.register_at_fork(after_in_child=self.stop)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def of(self, tree: object) -> frozenset[Draw]:
        """The draws that the values of these tensors were made from."""
        found: set[Draw] = set()
        for tensor in _plain_tensors(tree) if self._drawn else ():
            if spans := self._drawn.get(tensor.untyped_storage()):
                start, end = _span(tensor)
                found.update(*(each for (a, b), each in spans.items() if a < end and start < b))
        return frozenset(found)

    def take(self, tensors: Mapping[str, Tensor | None]) -> DrawsByName:
        """The draws of each tensor that has any. They are forgotten, as it is now compared."""
        found = {name: draws for name, tensor in tensors.items() if (draws := self.of(tensor))}
        self._forget(tensors)
        self._saved = frozenset()
        return found

    def _forget(self, tree: object) -> None:
        for tensor in _plain_tensors(tree) if self._drawn else ():
            if spans := self._drawn.get(tensor.untyped_storage()):
                start, end = _span(tensor)
                for covered in [(a, b) for a, b in spans if start <= a and b <= end]:
                    del spans[covered]

    def start(self) -> None:
        self._switch(on=True)

    def ignore_earlier_arrays(self) -> None:
        self._numpy.mark()

    def stop(self) -> None:
        self._switch(on=False)

    def _switch(self, on: bool) -> None:
        if (self in _python_dispatch._get_current_dispatch_mode_stack()) != on:
            put_lowest(Draws, self if on else None)

    def _draw(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._is_between_passes():
            with self._rank.own_code():
                self._on_draw(_user_lines())
                if self.is_wanted:
                    self.start()
                elif self.wants_buffers:
                    # Following each layer's initialisation would slow every model's construction.
                    self._switch(on=not is_called_from("torch.nn.init"))
        return original(*args, **kwargs)

    def _convert(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """An array counts as drawn if NumPy has drawn anything since backward or wrapping."""
        tensor = original(*args, **kwargs)
        if torch.compiler.is_compiling() or not (args and type(args[0]) is np.ndarray):
            return tensor
        is_ours = module_of(caller(sys._getframe())).startswith("shardcheck.")
        if self.is_wanted and not is_ours and self._is_between_passes():
            with self._rank.own_code():
                if self._numpy.has_drawn():
                    draw = Draw(_user_lines(), "numpy", (), _digest_of_source(args[0]))
                    self._write(tensor, frozenset([draw]), overwrites=True)
                    self.start()
        return tensor

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._saved |= self.of((args, kwargs))
        return original(*args, **kwargs)

    def _load(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        self._write(loaded, self._saved, overwrites=False)
        return loaded

    def _is_between_passes(self) -> bool:
        is_loop = self._rank.is_this_process and threading.current_thread() is self._rank.thread
        return is_loop and not (in_backward() or in_forward())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, torch._ops.OpOverload) and not func.is_view:
            with self._rank.own_code():
                self._follow(func, args, kwargs or {}, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: object) -> None:
        name, schema = func.overloadpacket.__name__, func._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        written = [each.name for each in schema.arguments if each.alias_info and each.name in given]
        targets = [given[each] for each in written] or [result]
        if func.namespace == "c10d":  # These schemas do not say what is written.
            targets = [args[0]]
        overwritten = [each for each in written if each == "out"]
        if name in _OVERWRITING or (is_random and name.endswith("_")):
            overwritten = written
        reads_only_shape = name.endswith("_like") or name.startswith("new_")
        inputs = [value for key, value in given.items() if key not in overwritten]
        inputs = [] if reads_only_shape else inputs
        own = set()
        if is_random:
            arguments = tuple(each for each in args if isinstance(each, float))
            own.add(Draw(_user_lines(), name, arguments, _digest(result)))
        if name.startswith("_foreach_"):
            # Each output is made from the inputs at its own index.
            for index, target in enumerate(targets[0]):
                sources = [each[index] if isinstance(each, list) else each for each in inputs]
                self._write(target, self.of(sources), bool(overwritten))
        else:
            self._write(targets, self.of(inputs) | own, bool(overwritten))

    def _write(self, targets: object, draws: frozenset[Draw], overwrites: bool) -> None:
        for tensor in _plain_tensors(targets) if draws or overwrites else ():
            # A strided view, such as a diagonal, spans elements that it leaves as they are.
            if overwrites and tensor.is_contiguous():
                self._forget(tensor)
            if draws:
                spans = self._drawn.setdefault(tensor.untyped_storage(), {})
                spans[_span(tensor)] = draws | spans.get(_span(tensor), frozenset())


class _NumpyDraws:
    """Watches NumPy's global generator, and the latest ones from `default_rng`."""

    def __init__(self) -> None:
        self._generators: deque[np.random.Generator] = deque(maxlen=_MOST_GENERATORS)
        self._marked = self._states()
        patch(np.random, "default_rng", self._make)

    def _make(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._generators.append(generator := original(*args, **kwargs))
        return generator

    def _states(self) -> bytes:
        states = [each.bit_generator.state for each in list(self._generators)]
        return pickle.dumps((np.random.get_state(), states))

    def mark(self) -> None:
        self._marked = self._states()

    def has_drawn(self) -> bool:
        return self._states() != self._marked


def in_forward() -> bool:
    return any(frame.f_code.co_name == "_call_impl" for frame in stack())


def _user_lines() -> Lines:
    lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in stack())
    return tuple(line for line in lines if is_users(line[0]))


def _plain_tensors(tree: object) -> Iterator[Tensor]:
    """The tensors that hold the values: of a DTensor, its local shard."""
    for tensor in (plain for each in tensors_in(tree) for plain in inner_tensors(each)):
        if not tensor.is_nested and torch._C._has_storage(tensor) and tensor.numel():
            yield tensor


def _digest(result: object) -> int:
    tensors = (each for each in _plain_tensors(result) if not (each.is_meta or is_fake(each)))
    return sum(digest(as_array(tensor)) for tensor in tensors)


def _digest_of_source(array: Array) -> int:
    """Each run takes another slice of one fixed array, and that is no other draw."""
    while type(array.base) is np.ndarray:
        array = array.base
    return digest(array.flat[:: array.size // _ELEMENTS_IN_A_DIGEST + 1])


def _span(tensor: Tensor) -> _Span:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first, reach = int(tensor.storage_offset()), sum((size - 1) * step for size, step in steps)
    return first * tensor.itemsize, (first + reach + 1) * tensor.itemsize
