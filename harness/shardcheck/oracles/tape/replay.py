"""Joins the ranks' tapes into one graph, and runs it under autograd."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardcheck.oracles.tape.exchange import COLLECTIVES, Call, senders
from shardcheck.oracles.tape.graph import (
    Backward,
    CannotFollow,
    Copy,
    Custom,
    Exchange,
    Geometry,
    Input,
    Leaf,
    Node,
    Operator,
    Overwrite,
    Piece,
    Scatter,
    Value,
    View,
    first_line,
)
from shardcheck.record.operators import by_name, generator_of, tensors_of, written_by

_Output = tuple[Node, int]


class Reading(NamedTuple):
    """Two things that a program does may be meant or not. A gradient that fits either is right."""

    custom_backwards: bool = True
    """A `Function` that never communicates has its own backward, and not its true derivative."""
    drops: bool = False
    """The gradient stops wherever `View.is_dropped`."""


class Graph:
    """The nodes that some results depend on, in an order in which they can run."""

    def __init__(self, tapes: Sequence[Sequence[Node]], results: Iterable[Value | None]) -> None:
        self.rank_of = {node: rank for rank, nodes in enumerate(tapes) for node in nodes}
        exchanges = (node for node in self.rank_of if isinstance(node, Exchange))
        self._exchanges = {(node.key, self.rank_of[node]): node for node in exchanges}
        self.results = [each for each in results if each is not None]
        self.order = _sorted(_nodes_in(self.results), self.sources)

    def partners(self, node: Exchange) -> list[Exchange]:
        """The nodes, on the ranks that send to it, of the same call."""
        try:
            return [self._exchanges[node.key, rank] for rank in senders(node)]
        except KeyError:
            where = f" at {node.location}" if node.location else ""
            raise CannotFollow(f"a collective{where} is not on every rank's tape") from None

    def inputs(self, node: Node) -> list[Value]:
        if isinstance(node, Exchange):
            return [value for partner in self.partners(node) for value in partner.inputs]
        return node.inputs

    def sources(self, node: Node) -> list[Node]:
        return _nodes_in(self.inputs(node))

    def views(self) -> Iterator[View]:
        values = itertools.chain(self.results, *map(self.inputs, self.order))
        return (value for value in values if isinstance(value, View))


def _nodes_in(values: Iterable[Value]) -> list[Node]:
    views = (value for value in values if isinstance(value, View))
    return [piece.node for view in views for piece in view.pieces if isinstance(piece, Piece)]


def _sorted(roots: Sequence[Node], sources: Callable[[Node], list[Node]]) -> list[Node]:
    """Depth first and without recursion, since a model is deeper than Python's stack."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += ((source, False) for source in reversed(sources(node)))
    return order


class Replay:
    """One run of a graph. A value is dropped after its last use, unless autograd has saved it."""

    def __init__(self, graph: Graph, reading: Reading, leaves: Mapping[Node, Tensor]) -> None:
        self._graph, self._reading, self._leaves = graph, reading, leaves
        self._values: dict[Node, list[Tensor]] = {}
        # Each output is split once, wherever a piece begins or ends. A slice for each piece would
        # cost a zero tensor of the whole size in backward, and FSDP1 has a piece for each weight.
        self._cuts: dict[_Output, list[int]] = defaultdict(list)
        self._chunks: dict[Node, dict[tuple[int, torch.dtype], Sequence[Tensor]]] = {}
        self._uses = Counter[Node]()
        for view in graph.views():
            for piece in view.pieces:
                if isinstance(piece, Piece):
                    self._uses[piece.node] += 1
                    self._cuts[piece.node, piece.output] += piece.start, piece.stop
        for (node, output), cuts in self._cuts.items():
            cuts[:] = sorted({0, *cuts, node.outputs[output].nbytes})

    def run(
        self, on_node: Callable[[Node, list[Tensor], list[Tensor]], None] | None = None
    ) -> list[Tensor]:
        """Returns the graph's results. `on_node` gets each node with its inputs and outputs."""
        for node in self._graph.order:
            try:
                values = [] if isinstance(node, Leaf) else self._graph.inputs(node)
                inputs = list(map(self._read, values))
                outputs = self._compute(node, inputs)
                self._values[node] = list(map(_fitted, outputs, node.outputs))
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                what = node.name[0] if isinstance(node, Operator) else "an operator"
                raise CannotFollow(f"{what} fails in the replay ({first_line(error)})") from None
            if on_node:
                on_node(node, inputs, self._values[node])
        return list(map(self._read, self._graph.results))

    def _compute(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        match node:
            case Operator():
                return self._operator(node, inputs)
            case Leaf():
                return [self._leaves[node]]
            case Copy():
                return [inputs[0].expand(node.outputs[0].size)]
            case Overwrite():
                return [inputs[1] + (inputs[0] - inputs[0].detach()).nan_to_num()]
            case Scatter():  # The derivative of `as_strided_scatter` is wrong for its first input.
                whole = inputs[0].clone()
                whole.as_strided(node.into.size, node.into.stride).copy_(inputs[1])
                return [whole]
            case Exchange():
                partners, rest = self._graph.partners(node), iter(inputs)
                sent = [[next(rest) for _ in partner.inputs] for partner in partners]
                me = node.members.index(self._graph.rank_of[node])
                return COLLECTIVES[node.name].compute(Call(me, partners, sent))
        assert isinstance(node, Custom)
        count = len(inputs) - len(node.outputs)
        if not (node.backward and self._reading.custom_backwards):
            return inputs[count:]
        results = [each.detach() for each in inputs[count:]]
        apply: Callable[..., Sequence[Tensor]] = _WithBackward.apply
        return apply(node.backward, results, *inputs[:count])

    def _operator(self, node: Operator, inputs: list[Tensor]) -> list[Tensor]:
        packet, overload = getattr(torch.ops.aten, node.name[0]), node.name[1]
        op = getattr(packet, overload) if overload else packet
        if node.outputs[0].dtype == torch.uint8:
            inputs = [each.float() if each.dtype == torch.uint8 else each for each in inputs]
        args, kwargs = _filled(node.args, inputs), _filled(node.kwargs, inputs)
        if overload and (targets := written_by(op, args, kwargs)):
            inputs = [t.clone() if any(t is each for each in targets) else t for t in inputs]
            args, kwargs = _filled(node.args, inputs), _filled(node.kwargs, inputs)
        if node.random_state is not None:
            generator_of(inputs[0]).set_state(node.random_state)
        outputs = tensors_of(op(*args, **kwargs)) or written_by(op, args, kwargs)
        if node.name[0].startswith("_scaled_dot_product") and len(self._cuts.get((node, 1), ())):
            outputs[1] = _with_derivative(outputs[1], by_name(op, args, kwargs))
        return outputs

    def _read(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        first, geometry = value.pieces[0], value.geometry
        is_whole = isinstance(first, Piece) and (first.start, first.stop) == (0, geometry.nbytes)
        if isinstance(first, Piece) and is_whole and first.node.outputs[first.output] == geometry:
            tensor = self._values[first.node][first.output]
        else:
            dtype = geometry.dtype.to_real()
            parts = [part for piece in value.pieces for part in self._parts(piece, dtype)]
            flat = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
            if geometry.dtype.is_complex:
                flat = torch.complex(flat[::2], flat[1::2])
            tensor = flat.as_strided(geometry.size, geometry.stride)
        for piece in value.pieces:
            if isinstance(piece, Piece):
                self._release(piece.node)
        return tensor.detach() if value.is_dropped and self._reading.drops else tensor

    def _parts(self, piece: Piece | Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        if isinstance(piece, Tensor):
            return [
                piece.float() if dtype == torch.uint8 else _reinterpreted(piece, piece.dtype, dtype)
            ]
        node, output, start, stop = piece
        geometry, cuts = node.outputs[output], self._cuts[node, output]
        if not geometry.is_dense:  # It is read whole, by the scatter that put it into memory.
            raise CannotFollow("memory with gaps is read as another tensor")
        chunks = self._chunks.setdefault(node, {})
        if (output, geometry.dtype) not in chunks:
            flat = self._values[node][output].permute(geometry.memory_order).reshape(-1)
            sizes = [(b - a) // geometry.dtype.itemsize for a, b in itertools.pairwise(cuts)]
            chunks[output, geometry.dtype] = flat.split(sizes) if len(sizes) > 1 else [flat]
        parts = chunks[output, geometry.dtype][
            bisect.bisect_left(cuts, start) : bisect.bisect_left(cuts, stop)
        ]
        if dtype == geometry.dtype:
            return parts
        return [_reinterpreted(torch.cat(list(parts)), geometry.dtype, dtype)]

    def _release(self, node: Node) -> None:
        self._uses[node] -= 1
        if not self._uses[node]:
            self._values.pop(node)
            self._chunks.pop(node, None)


def _filled(value: Any, inputs: Sequence[Tensor]) -> Any:
    if isinstance(value, Input):
        return inputs[value.position]
    if isinstance(value, list | tuple):
        return [_filled(item, inputs) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, inputs) for key, item in value.items()}
    return value.clone_state() if isinstance(value, torch._C.Generator) else value


def _fitted(tensor: Tensor, geometry: Geometry) -> Tensor:
    """Gives a result the shape, dtype and strides that it had in the run."""
    if tensor is None:
        return tensor
    if tensor.shape != geometry.size:
        tensor = tensor.reshape(geometry.size)
    if tensor.dtype != geometry.dtype and geometry.dtype != torch.uint8:
        tensor = tensor.to(geometry.dtype)
    if tensor.stride() != geometry.stride and geometry.is_dense:
        order = geometry.memory_order
        inverse = sorted(range(len(order)), key=order.__getitem__)
        tensor = tensor.permute(order).contiguous().permute(inverse)
    return tensor


def _reinterpreted(flat: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
    """`Tensor.view(dtype)`, with a gradient.

    Bytes are only ever moved. So a number stands in the place of its first byte, beside zeros.
    """
    if source == target:
        return flat
    if target == torch.uint8:
        return torch.nn.functional.pad(flat.float()[:, None], (0, source.itemsize - 1)).reshape(-1)
    if source == torch.uint8:
        return flat[:: target.itemsize].to(target)
    if source.is_complex and target == source.to_real():
        return torch.view_as_real(flat).reshape(-1)
    raise CannotFollow(f"memory of {source} is read as {target}")


def _with_derivative(log_sum_exp: Tensor, given: Mapping[str, Any]) -> Tensor:
    """Attention kernels return it as a constant, and ring attention merges blocks with it."""
    query, key = (given[name].to(log_sum_exp.dtype) for name in ("query", "key"))
    key = key.repeat_interleave(query.size(-3) // key.size(-3), dim=-3)
    scores = query @ key.mT * (given.get("scale") or query.size(-1) ** -0.5)
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores = scores + mask
    ours: Tensor = scores.logsumexp(-1)
    return log_sum_exp + (ours - ours.detach())


class _WithBackward(torch.autograd.Function):
    """Returns `results`, and takes their gradients to `arguments` as a taped backward did."""

    @staticmethod
    def forward(context: Any, backward: Backward, results: list[Tensor], *arguments: Tensor) -> Any:
        context.taped = backward
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        taped: Backward = context.taped
        pairs = zip(taped.given, gradients, strict=True)
        leaves: dict[Node, Tensor] = {leaf: gradient for leaf, gradient in pairs if leaf}
        results = iter(Replay(Graph([taped.nodes], taped.returned), Reading(), leaves).run())
        return None, None, *(None if each is None else next(results) for each in taped.returned)
