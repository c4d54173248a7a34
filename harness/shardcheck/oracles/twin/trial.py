"""Runs the twin once, and compares it with the recording at every module's boundaries."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.data.forward import Deviation
from shardcheck.errors import reason_of
from shardcheck.oracles.reference.tolerance import kernel_noise
from shardcheck.oracles.twin.activations import compare
from shardcheck.oracles.twin.model import Fusion, build_twin
from shardcheck.oracles.twin.recording import Boundary, CannotFollow, Recording
from shardcheck.parallel.parameters import class_name, join_path
from shardcheck.record.randomness import random_digest
from shardcheck.record.trees import tensors_in

# Between two boundaries lie a few kernels, as in an attention layer, and each of them rounds.
_KERNELS = 8


class _Deviated(BaseException):
    """Ends a trial. The model's own `except Exception` must not catch it."""


class _Alone(TorchDispatchMode):
    """Keeps the twin from the other ranks, and notes the sizes into which it cuts features."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.cuts: list[tuple[int, ...]] = []
        self.communicates = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace or DTensor in types:
            self.communicates = True
            raise _Deviated
        if func is torch.ops.aten.split_with_sizes.default:
            self.cuts.append(tuple(args[1]))
        return func(*args, **(kwargs or {}))


class Trial:
    """The constructor runs the twin, up to the first difference or exception."""

    def __init__(self, recording: Recording, dim: int | None, fusions: Sequence[Fusion]) -> None:
        self.deviation: Deviation | None = None
        self.crash: str | None = None
        self.progress = 0
        """How many boundaries it passed."""
        self.stack: list[nn.Module] = []
        """The real modules whose twins were running when it ended, the innermost last."""
        self.feeders: list[nn.Module] = []
        """The column-parallel layers that ran since the last row-parallel one."""
        self.has_met_shards = False
        """Whether a sharded layer has given the same output in both."""
        self.has_same_output = False
        # Whether a tensor at the latest boundary was shown to be the same.
        self._agrees = False
        self._recording = recording
        self._orders = {each.layer: each.order(recording.ranks) for each in fusions}
        self._calls: Counter[tuple[nn.Module, str]] = Counter()
        self._tolerance = _KERNELS * kernel_noise(recording.dtype)
        self._run(dim)

    @property
    def matches(self) -> bool:
        return self.deviation is None and self.crash is None

    def _run(self, dim: int | None) -> None:
        recording, alone = self._recording, _Alone()
        twins = build_twin(recording, self._orders)
        for module, twin in twins.items():
            twin.register_forward_pre_hook(functools.partial(self._enter, module), with_kwargs=True)
            twin.register_forward_hook(functools.partial(self._leave, module))
        recording.random_state.restore()
        random_state = random_digest()
        try:
            args, kwargs = recording.whole_inputs(dim)
            with contextlib.suppress(_Deviated), torch.no_grad(), alone:
                twins[recording.root](*args, **kwargs)
        except Exception as error:
            self.crash = reason_of(error)
        if alone.communicates:
            raise CannotFollow(f"the code of {self.place} itself works with other ranks")
        self.cuts = alone.cuts
        self.drew_random_numbers = random_digest() != random_state

    @property
    def place(self) -> str:
        return (self.stack and self._recording.paths[self.stack[-1]]) or "the model"

    def _enter(self, module: nn.Module, twin: nn.Module, args: Any, kwargs: Any) -> Any:
        replacements = self._compare(module, "input", (args, kwargs))
        self.stack.append(module)
        return _replaced(args, replacements), {
            k: _replaced(v, replacements) for k, v in kwargs.items()
        }

    def _leave(self, module: nn.Module, twin: nn.Module, args: Any, output: Any) -> Any:
        weight = self._recording.weights.get(module, {}).get("weight")
        is_column = weight and weight.is_column_parallel and not isinstance(module, nn.Embedding)
        if is_column:
            self.feeders.append(module)
        replacements = self._compare(module, "output", output)
        self.stack.pop()
        if self._recording.is_parallel(module):
            self.has_met_shards |= self._agrees
            if not is_column:
                self.feeders.clear()
        if not self.stack:
            self.has_same_output = self._agrees
        return _replaced(output, replacements)

    def _compare(self, module: nn.Module, side: Any, tree: object) -> dict[int, Tensor]:
        """Returns the tensors with which the twin is to go on, by the ids of its own."""
        boundary = Boundary(module, side, self._calls[module, side])
        self._calls[module, side] += 1
        recorded, tensors = self._recording.activations.get(boundary, []), list(tensors_in(tree))
        order = next((self._orders[each] for each in self.feeders if each in self._orders), None)
        order = self._orders.get(module, order)
        replacements, self._agrees = {}, False
        pairs = zip(recorded, tensors, strict=True) if len(recorded) == len(tensors) else ()
        for value, ours in pairs:
            if isinstance(value.local, DTensor) and value.local.shape != ours.shape:
                # The model cuts a tensor up by itself, so the twin holds a shard as well.
                self.crash = f"an activation has the shape {tuple(ours.shape)}"
                raise _Deviated
            found = compare(value.pieces, self._recording.ranks, ours, self._tolerance, order)
            if found.distance is not None:
                self.deviation = self._describe(boundary, found.distance)
                raise _Deviated
            if found.joined is None:
                # FSDP's policy casts a unit's inputs and outputs, and the twin has no FSDP.
                if ours.dtype != value.local.dtype and ours.is_floating_point():
                    replacements[id(ours)] = ours.to(value.local.dtype)
                continue
            self._agrees = True
            if found.joined.dtype != ours.dtype or not torch.equal(found.joined, ours):
                with_our_strides = torch.empty_like(ours, dtype=found.joined.dtype)
                replacements[id(ours)] = with_our_strides.copy_(found.joined)
        self.progress += 1
        return replacements

    def _describe(self, boundary: Boundary, distance: float) -> Deviation:
        paths, maker = self._recording.paths, self.stack[-1]
        return Deviation(
            module=paths[maker],
            kind=class_name(maker),
            activation=f"the {boundary.side} of {paths[boundary.module] or 'the model'}",
            distance=distance,
            tolerance=self._tolerance,
            location=self._recording.lines[boundary],
            parameters=tuple(join_path(paths[each], "weight") for each in self.feeders),
        )


def _replaced(value: Any, replacements: dict[int, Tensor]) -> Any:
    """Other containers are left alone, since a model may rely on their identity."""
    if type(value) is tuple:
        return tuple(_replaced(each, replacements) for each in value)
    return replacements.get(id(value), value)
