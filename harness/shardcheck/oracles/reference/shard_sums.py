"""Makes a program's own sums over shards come out right in the reference.

[Note: Sums over shards]
A program may add up a statistic of its shards, such as a squared norm, over the ranks. In the
reference every rank's "shard" is the whole tensor, so the sum would count it once for each rank.
There the first rank stands for the holder of the whole tensor, and the others contribute zeros, as
if their shards were empty. Only a gather of the shards themselves gets a chunk from each rank, so
that the chunks make up the whole tensor again.

No collective says whether it adds up shards or, like a count of tokens, the ranks' own data. So the
FSDP run sends what each rank puts in. From that the reference learns only how many ranks should
count: all, one, or under HSDP one for each replica. The numbers that it adds are its own, so a norm
that is never summed, or is summed wrongly, still differs from the FSDP run's.
"""

import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardcheck.data.facts import ReplicasCounted, ShardsAdded
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import current_user_line, module_of, stack
from shardcheck.record.arrays import Array, as_array, dot
from shardcheck.record.oracle import epsilon

Kind = Literal["sum", "gather"]

# For each collective: what it does, and the argument that a rank puts in.
_COLLECTIVES: dict[Any, dict[str, tuple[Kind, str]]] = {
    dist: {
        "all_reduce": ("sum", "tensor"),
        "reduce": ("sum", "tensor"),
        "all_gather": ("gather", "tensor"),
        "all_gather_into_tensor": ("gather", "input_tensor"),
        "all_gather_object": ("gather", "obj"),
        "all_gather_single": ("gather", "input_tensor"),
        "all_to_all_single": ("gather", "input"),
        "gather": ("gather", "tensor"),
    },
    functional: {
        "all_reduce": ("sum", "self"),
        "all_gather_single": ("gather", "self"),
        "all_gather_tensor": ("gather", "self"),
    },
}
# A larger tensor is no list of statistics, and is described by its sums alone.
_MOST_ELEMENTS = 1 << 12
# The candidates for a total are a factor of 2 or so apart, so choosing needs little precision.
_CLOSE = 1e-3
_signature = functools.cache(inspect.signature)


@dataclass(frozen=True)
class Part:
    """What one rank puts into a collective."""

    shape: tuple[int, ...]
    values: Array | None
    total: float
    squares: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Part":
        values = as_array(tensor).ravel()
        kept = values.astype(np.float64) if values.size <= _MOST_ELEMENTS else None
        with np.errstate(all="ignore"):
            total = float(values.sum(dtype=np.float64))
            return cls(tuple(tensor.shape), kept, total, dot(values, values))


@dataclass(frozen=True)
class Call:
    """One of the program's collectives, just before it starts."""

    key: Hashable
    """The operation and the line that calls it, which are the same in both runs."""
    kind: Kind
    tensor: Tensor
    group: dist.ProcessGroup
    takes_rows: bool
    """Whether it is a gather whose output can be made to fit a part of `tensor` from each rank."""


def watch_sums(rank: Rank, before: Callable[[Call], Tensor | None]) -> None:
    """`before` may return what this rank is to put in, in place of the call's tensor."""

    def collective(
        kind: Kind, name: str, is_functional: bool, original: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        is_loop = rank.is_this_process and threading.current_thread() is rank.thread
        if not (is_loop and _is_the_programs(kind, is_functional)):
            return original(*args, **kwargs)
        given = _signature(original).bind(*args, **kwargs).arguments
        value = given[name]
        with rank.own_code():
            tensor, group = _as_tensor(value), _process_group(given.get("group"))
            part = None
            if tensor is not None and group is not None and _adds(given):
                key = original.__name__, _calling_line()
                takes_rows = kind == "gather" and (is_functional or _takes_rows(given, tensor))
                part = before(Call(key, kind, tensor, group, takes_rows))
        if part is None:
            return original(*args, **kwargs)
        if kind == "sum" and not is_functional:
            value.data.copy_(part.detach())  # The result is written to the input.
        else:
            given[name] = part if isinstance(value, Tensor) else part.tolist()
        for output in given.get("tensor_list", ()):
            if output.numel() != part.numel():
                output.data = output.new_empty(part.shape)
        positional = [given.pop(each) for each in list(given)[: len(args)]]
        return original(*positional, **given)

    def wrapper(kind: Kind, name: str, is_functional: bool) -> Function:
        return functools.partial(collective, kind, name, is_functional)

    for module, table in _COLLECTIVES.items():
        for function in table.keys() & vars(module).keys():
            patch(module, function, wrapper(*table[function], module is functional))


def _is_the_programs(kind: Kind, is_functional: bool) -> bool:
    """torch's own collectives know what is sharded, but for those that it makes for the program."""
    module = module_of(caller(sys._getframe(2)))
    if module.startswith("torch.distributed.nn"):
        return True
    # DTensor adds up the `Partial` values that the program gives it.
    is_partial = is_functional and kind == "sum"
    return is_partial or module.partition(".")[0] not in ("shardcheck", "torch")


def _takes_rows(given: dict[str, Any], whole: Tensor) -> bool:
    """The program may have sized the output by the parameter, or by what it takes for a shard."""
    if "output_tensor" in given:
        return bool(given["output_tensor"].numel() == whole.numel())
    outputs = given.get("tensor_list", ())
    is_large_view = (each._base is not None and each.numel() == whole.numel() for each in outputs)
    return bool(outputs) and not any(is_large_view)


def _calling_line() -> tuple[str, int]:
    for frame in stack():
        if module_of(frame).partition(".")[0] not in ("shardcheck", "torch"):
            return frame.f_code.co_filename, frame.f_lineno
    return "", 0


def _as_tensor(value: object) -> Tensor | None:
    if isinstance(value, Tensor):
        is_plain = not (isinstance(value, DTensor) or torch._is_functional_tensor(value))
        has_values = not (value.is_meta or isinstance(value, torch._subclasses.FakeTensor))
        is_dense = value.layout is torch.strided and not value.is_complex()
        return value if is_plain and has_values and is_dense else None
    numbers = value if isinstance(value, list) else [value]
    if numbers and all(type(each) is float for each in numbers):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return None


def _process_group(group: Any) -> dist.ProcessGroup | None:
    """None for a group that this rank is not in, or that is given in another way."""
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        group = group, 0
    if isinstance(group, tuple):
        group = group[0].get_group(group[1])
    group = dist.group.WORLD if group is None else group
    return group if isinstance(group, dist.ProcessGroup) and group.size() > 1 else None


def _adds(given: dict[str, Any]) -> bool:
    """A maximum or an average of equal values is that value, and needs no help."""
    operation = given.get("op", given.get("reduceOp", "sum"))
    if isinstance(operation, str):
        return operation.lower() == "sum"
    return bool(operation == dist.ReduceOp.SUM)


class ShardSums:
    """The reference's side of [Note: Sums over shards]."""

    def __init__(
        self, emit: Callable[[object], None], is_sharded: Callable[[Tensor], bool]
    ) -> None:
        """`is_sharded` recognises the weights and gradients that the FSDP run shards."""
        self._emit, self._is_sharded = emit, is_sharded
        self._latest: dict[Hashable, Array] = {}
        self._reported: set[Hashable] = set()
        self.obstacle: str | None = None
        """What the program has done that has no counterpart for whole tensors."""
        self.gradient_norm = 0.0
        """That of the whole model, after the latest backward."""
        self.has_unsharded_parameters = False

    def own_part(self, call: Call, theirs: Part | None) -> Tensor | None:
        """What this rank puts in, if not the call's tensor. It is a collective of `call.group`."""
        pairs: list[Any] = [None] * call.group.size()
        dist.all_gather_object(pairs, (Part.of(call.tensor), theirs), group=call.group)
        our_parts, their_parts = zip(*pairs, strict=True)
        if all(their_parts):
            if call.takes_rows and _are_equal_chunks(our_parts, their_parts):
                return call.tensor.chunk(len(pairs))[call.group.rank()].contiguous()
            with np.errstate(all="ignore"):
                self._latest[call.key] = self._count_holders(call, our_parts, their_parts)
        # A loop over flat parameters makes fewer calls than one over the reference's parameters.
        holders = self._latest.get(call.key)
        if holders is None or holders.size not in (1, call.tensor.numel()):
            return None
        muted = holders <= call.group.rank()
        shape = call.tensor.shape if muted.size > 1 else ()
        mask = torch.from_numpy(muted).reshape(shape).to(call.tensor.device)
        return call.tensor.masked_fill(mask, 0) if muted.any() else None

    def _count_holders(self, call: Call, ours: Sequence[Part], theirs: Sequence[Part]) -> Array:
        """For each element, or for all at once: how many ranks count."""
        everyone, close = np.array([len(ours)]), max(_CLOSE, 2 * epsilon(call.tensor.dtype))
        is_alike = len({part.shape for part in (*ours, *theirs)}) == 1
        if not is_alike and (self._is_sharded(call.tensor) or _are_shards(ours, theirs, close)):
            # Replicas of a shard may well be added up, as HSDP does.
            if len({part.squares for part in ours}) == 1 < len({part.squares for part in theirs}):
                self._exchanges_shards(call)
            return everyone
        by_element = is_alike and ours[0].values is not None
        own, other = (
            np.array([part.values if by_element else [part.total] for part in parts])
            for parts in (ours, theirs)
        )
        holders, is_explained = best_holders(own, other, close, call.kind)
        depends_on_shard = _is_uniform(own) & ~_is_uniform(other) & ~is_explained
        if call.kind == "gather":
            if depends_on_shard.any():
                self._exchanges_shards(call)
            return holders
        if depends_on_shard.any() and self.has_unsharded_parameters:
            # Each rank may have added its share of those, and one rank's share is not the whole.
            self._note_obstacle("the program sums over sharded and unsharded tensors at once")
        times = int(holders.min())
        is_the_norm = math.isclose(ours[0].total, self.gradient_norm**2, rel_tol=close)
        if 1 < times < len(ours) and is_the_norm:
            self._emit_once(call, ReplicasCounted(times, current_user_line()))
        return np.where(depends_on_shard, 1, holders)

    def _exchanges_shards(self, call: Call) -> None:
        if call.kind == "gather":
            self._note_obstacle("the program passes its shards between the ranks by hand")
        else:
            self._emit_once(call, ShardsAdded(current_user_line()))

    def _note_obstacle(self, what: str) -> None:
        location = current_user_line()
        self.obstacle = f"{what} at {location}" if location else what

    def _emit_once(self, call: Call, fact: object) -> None:
        if call.key not in self._reported:
            self._reported.add(call.key)
            self._emit(fact)


def best_holders(ours: Array, theirs: Array, close: float, kind: Kind) -> tuple[Array, Array]:
    """For each column: how many of our rows add up to all of theirs, and whether any number does.

    There is a row for each rank. Where no number fits, the answer is all ranks.
    """
    ranks = len(ours)
    counts = [count for count in range(ranks, 0, -1) if ranks % count == 0]
    errors = []
    for count in counts:
        error = _relative_error(ours[:count], theirs)
        if kind == "gather":  # The program may go on to take the norm of the ranks' norms.
            error = np.fmin(error, _relative_error(ours[:count] ** 2, theirs**2))
        errors.append(np.nan_to_num(error, nan=np.inf))
    fits = np.min(errors, axis=0) <= close
    holders = np.where(fits, np.array(counts)[np.argmin(errors, axis=0)], ranks)
    for extreme in (np.max, np.min) if kind == "gather" else ():
        fits |= np.isclose(extreme(ours, axis=0), extreme(theirs, axis=0), rtol=close, atol=0)
    return holders, fits


def _relative_error(ours: Array, theirs: Array) -> Array:
    gap = abs(ours.sum(axis=0) - theirs.sum(axis=0))
    return np.where(gap == 0, 0.0, gap / abs(theirs).sum(axis=0))


def _is_uniform(rows: Array) -> Array:
    return np.asarray((rows == rows[0]).all(axis=0))


def _are_equal_chunks(ours: Sequence[Part], theirs: Sequence[Part]) -> bool:
    """Whether every rank has one whole tensor, where in the FSDP run it has its share of rows."""
    if len({(part.shape, part.squares) for part in ours}) > 1 or not ours[0].shape:
        return False
    rows, *rest = ours[0].shape
    return rows > 0 and all(part.shape == (rows / len(ours), *rest) for part in theirs)


def _are_shards(ours: Sequence[Part], theirs: Sequence[Part], close: float) -> bool:
    """Whether their parts are the pieces of the tensor that each of ours is."""
    own, other = (np.array([[part.squares] for part in parts]) for parts in (ours, theirs))
    holders, fits = best_holders(own, other, close, "sum")
    return bool(fits[0] and holders[0] < len(ours) and _is_uniform(own)[0])
