"""Describes a call to a dispatcher operator, and asks the meta kernel what it would return."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from shardcheck.record.operators import tensors_of

Operator = Any
"""An `OpOverload`, such as `aten.add.Tensor`."""

aten = torch.ops.aten
_SEQUENCES = (list, tuple)
_VALUE_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass(frozen=True)
class OpTraits:
    """What an operator's schema and tags say about it."""

    is_view: bool
    """The operator touches only metadata, so its real kernel reads no data."""
    is_in_place: bool
    """The operator writes into its arguments, and returns the first of them or nothing."""
    needs_values: bool
    """The shape of its result, or a Python number that it returns, may depend on values."""
    written: tuple[tuple[int, str], ...]
    """The positions and names of the arguments that it changes."""


@dataclass(frozen=True)
class OutputMeta:
    """The metadata of one tensor that an operator returns."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int
    aliased: int | None
    """The index of the input tensor whose storage it shares."""
    is_input: bool
    """The output is that input tensor itself, as with `out=`, and not a view of it."""


@dataclass(frozen=True)
class MetaResult:
    result: Any
    """The operator's result, with an `OutputMeta` for each tensor."""
    outputs: tuple[OutputMeta, ...]


@functools.cache
def traits_of(operator: Operator) -> OpTraits:
    schema, tags = operator._schema, operator.tags
    written = []
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append((position, argument.name))
    resizes = operator.overloadpacket in (aten.resize_, aten.resize_as_)
    returns_first = len(schema.returns) == 1 and written[:1] == [(0, "self")]
    is_view = operator.is_view or torch.Tag.inplace_view in tags
    return OpTraits(
        is_view=(is_view and not resizes) or operator.overloadpacket is aten._unsafe_view,
        is_in_place=not resizes and (returns_first or (bool(written) and not schema.returns)),
        needs_values=not _VALUE_DEPENDENT.isdisjoint(tags),
        written=tuple(written),
    )


class OpCall(NamedTuple):
    """An operator and its arguments, as `__torch_dispatch__` receives them."""

    func: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inputs(self) -> list[Tensor]:
        return tensors_of((self.args, tuple(self.kwargs.values())))

    def written(self) -> list[Tensor]:
        """The inputs that the call changes in place."""
        func, args, kwargs = self
        if func.namespace == "c10d":  # These schemas do not mark the arguments that are written.
            return tensors_of(args[0])
        slots = traits_of(func).written
        return tensors_of([args[at] if at < len(args) else kwargs.get(name) for at, name in slots])


_meta_results: dict[object, MetaResult] = {}


def meta_result(call: OpCall) -> MetaResult:
    """What the call would return. Raises whatever the meta kernel raises.

    Results are cached by the inputs' metadata: a model's layers repeat, so most calls are hits.
    """
    arguments = _cache_key((call.args, tuple(call.kwargs.items())))
    key = (call.func, arguments, torch.get_default_dtype())
    if (known := _meta_results.get(key)) is None:
        known = _meta_results[key] = _run_on_meta(call)
    return known


def _cache_key(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple([_cache_key(item) for item in value])
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _run_on_meta(call: OpCall) -> MetaResult:
    operator = call.func
    args, kwargs = tree_map(_to_meta, (call.args, call.kwargs))
    if any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    inputs = OpCall(operator, args, kwargs).inputs()
    storages = {tensor.untyped_storage()._cdata: index for index, tensor in enumerate(inputs)}

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        storage = value.untyped_storage()
        index = storages.get(storage._cdata)
        return OutputMeta(
            shape=tuple(value.shape),
            stride=value.stride(),
            offset=int(value.storage_offset()),
            dtype=value.dtype,
            nbytes=storage.nbytes(),
            aliased=index,
            is_input=index is not None and inputs[index] is value,
        )

    kernel = _grouped_mm if operator is aten._grouped_mm.default else operator
    result = tree_map(describe, kernel(*args, **kwargs))
    outputs = tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, OutputMeta))
    return MetaResult(result, outputs)


def _grouped_mm(left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    """Replaces torch's meta kernel, which takes only bf16 though the real ones take any dtype."""
    if right.ndim == 3:
        return left.new_empty(*left.shape[:-1], right.shape[-1])
    groups = (len(rest[0]),) if left.ndim == 2 else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value
