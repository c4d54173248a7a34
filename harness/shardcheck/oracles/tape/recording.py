"""Builds one rank's graph, from the reads and writes of tensors that `mode.py` reports."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardcheck.data.quantities import format_bytes
from shardcheck.oracles.tape.graph import (
    CannotFollow,
    Geometry,
    Leaf,
    Node,
    Piece,
    Scatter,
    Value,
    View,
    first_line,
)
from shardcheck.oracles.tape.memory import Memory, Run, extent
from shardcheck.patching.user_code import current_user_line

# A constant of this many bytes is stored once, however often it is read. Frozen weights are such.
_LARGE = 1 << 16
# A loop that never calls an optimizer would otherwise be taped for ever.
_MOST_NODES = 300_000


class Source(NamedTuple):
    """The output of a node that some memory holds."""

    node: Node
    output: int
    is_unseen: bool
    """Autograd does not know that it depends on a parameter, for want of a collective's formula."""


class Recording:
    """The nodes so far, and which of them each tensor's memory holds."""

    def __init__(self, limit: int) -> None:
        self.nodes: list[Node] = []
        self.nbytes = 0
        """What the replay will need for this rank's values and constants."""
        self.limit = limit
        self.lost: str | None = None
        """Why the tape has had to give up."""
        self.caveat: str | None = None
        self._memory = Memory[Source]()
        # Tensors that share their storage with others, and not their history. The key is `_cdata`.
        self._aliases: dict[int, tuple[Tensor, Memory[Source]]] = {}
        self._constants: dict[object, Tensor] = {}

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Tensors come in more kinds than the tape knows. None of them may crash the program."""
        try:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                yield
        except CannotFollow as error:
            self.lost = self.lost or str(error)
        except RuntimeError as error:
            self.lost = self.lost or f"a tensor cannot be read ({first_line(error)})"

    def note_caveat(self, what: str) -> None:
        """See `StepTape.caveat`."""
        if self.caveat is None:
            line = current_user_line()
            self.caveat = f"{what}, at {line}" if line else what

    def sources(self, tensor: Tensor) -> list[Run[Source]]:
        """Empty if the tensor depends on no parameter."""
        return self._memory_of(tensor).under(tensor)

    def read(self, tensor: Tensor, is_dropped: bool = False) -> Value:
        if not (runs := self.sources(tensor)):
            return self.constant(tensor)
        at, stop = extent(tensor)
        pieces: list[Piece | Tensor] = []
        for run in runs:
            if run.start > at:
                pieces.append(self._gap(tensor, at, run.start))
            first, at = max(at, run.start), min(stop, run.stop)
            node, output, _ = run.record
            pieces.append(Piece(node, output, first - run.origin, at - run.origin))
        if at < stop:
            pieces.append(self._gap(tensor, at, stop))
        return View(tuple(pieces), Geometry.of(tensor), is_dropped)

    def constant(self, tensor: Tensor) -> Tensor:
        geometry = Geometry.of(tensor)
        if geometry.span > tensor.numel() or tensor.is_conj() or tensor.is_neg():
            copy = tensor.detach().clone()
        else:  # `clone` would write out an expanded tensor in full.
            copy = _flat(tensor).clone().as_strided(geometry.size, geometry.stride)
        if geometry.nbytes >= _LARGE:
            key = geometry, zlib.crc32(_flat(copy).cpu().view(torch.uint8).numpy().data)
            if key in self._constants:
                return self._constants[key]
            self._constants[key] = copy
        self._spend(Geometry.of(copy).nbytes)
        return copy

    def leaf(self, tensor: Tensor) -> Leaf:
        node = Leaf(inputs=[tensor.detach().clone()])
        self.add(node, [tensor])
        return node

    def add(self, node: Node, outputs: Sequence[Tensor], is_unseen: bool = False) -> None:
        """Adds a node that has just written `outputs`."""
        self.nodes.append(node)
        node.outputs = [Geometry.of(tensor) for tensor in outputs]
        for index, tensor in enumerate(outputs):
            geometry, source = node.outputs[index], Source(node, index, is_unseen)
            if not self._can_hold_values(tensor, node):
                self.erase(tensor)
            elif tensor.is_contiguous() or geometry.is_dense:
                self._memory_of(tensor).write(tensor, source)
            else:
                self._scatter(tensor, source)
            self._spend(geometry.nbytes)

    def erase(self, tensor: Tensor) -> None:
        """The tensor has been filled with values that depend on no parameter."""
        if tensor.is_contiguous() or Geometry.of(tensor).is_dense:
            self._memory_of(tensor).write(tensor, None)
        elif self.sources(tensor):
            self._scatter(tensor, self.constant(tensor))

    def separate(self, tensor: Tensor) -> None:
        """From now on this tensor and its views have no history in common with their storage."""
        self._aliases[tensor._cdata] = tensor, Memory()

    def viewed(self, base: Tensor, views: Sequence[Tensor]) -> None:
        if alias := self._aliases.get(base._cdata):
            self._aliases.update((view._cdata, (view, alias[1])) for view in views)

    def _memory_of(self, tensor: Tensor) -> Memory[Source]:
        alias = self._aliases.get(tensor._cdata) if self._aliases else None
        return alias[1] if alias else self._memory

    @staticmethod
    def _can_hold_values(tensor: Tensor, node: Node) -> bool:
        """Indices and masks are constants. But FSDP moves a unit of mixed dtypes as bytes."""
        if tensor.dtype == torch.uint8:
            views = (each for each in node.inputs if isinstance(each, View))
            return any(view.geometry.dtype == torch.uint8 for view in views)
        return tensor.is_floating_point() or tensor.is_complex()

    def _scatter(self, tensor: Tensor, source: Source | Tensor) -> None:
        """A write to some elements of an extent becomes a write to all of it."""
        geometry, whole = Geometry.of(tensor), _flat(tensor)
        self.viewed(tensor, [whole])
        value: Value
        if isinstance(source, Tensor):
            value, is_unseen = source, False
        else:
            piece = Piece(source.node, source.output, 0, geometry.nbytes)
            value, is_unseen = View((piece,), geometry), source.is_unseen
        self.add(Scatter(geometry, inputs=[self.read(whole), value]), [whole], is_unseen)

    def _gap(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        size = tensor.itemsize
        return self.constant(
            tensor.detach().as_strided(((stop - start) // size,), (1,), start // size)
        )

    def _spend(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self.limit:
            raise CannotFollow(f"its replay would need over {format_bytes(self.limit)} for a rank")
        if len(self.nodes) > _MOST_NODES:
            raise CannotFollow(f"one step has over {_MOST_NODES:,} operators")


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((Geometry.of(tensor).span,), (1,))
