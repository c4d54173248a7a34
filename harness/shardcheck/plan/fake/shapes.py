"""Asks torch's meta kernels what an operator would return, once for each kind of call."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

Operator = Any
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

aten = torch.ops.aten
_SEQUENCES = (list, tuple)


@dataclass(frozen=True)
class Traits:
    is_view: bool
    """It changes or makes only metadata, so the real kernel reads nothing."""
    is_in_place: bool
    """It returns its first argument or nothing."""
    is_collective: bool
    needs_values: bool
    """The shape of its result, or a Python number that it returns, may depend on values."""
    written: tuple[tuple[int, str], ...]
    """The positions and names of the arguments that it changes."""


@dataclass(frozen=True)
class Output:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int
    aliased: int | None
    """The index of the input tensor whose storage it shares."""
    is_input: bool


@dataclass(frozen=True)
class Prediction:
    result: Any
    """The operator's result, with an `Output` for each tensor."""
    outputs: tuple[Output, ...]


@functools.cache
def traits_of(operator: Operator) -> Traits:
    schema, tags = operator._schema, operator.tags
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    resizes = operator.overloadpacket in (aten.resize_, aten.resize_as_)
    returns_first = len(schema.returns) == 1 and written[:1] == ((0, "self"),)
    is_view = operator.is_view or torch.Tag.inplace_view in tags
    return Traits(
        is_view=(is_view and not resizes) or operator.overloadpacket is aten._unsafe_view,
        is_in_place=not resizes and (returns_first or (bool(written) and not schema.returns)),
        is_collective="c10d" in operator.namespace,
        needs_values=bool(
            {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*tags}
        ),
        written=written,
    )


def tensors_in(value: Any) -> list[Tensor]:
    """Among an operator's arguments or results. It runs for each one, so it knows only lists."""
    found: list[Tensor] = []
    for item in value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, _SEQUENCES):
            found += tensors_in(item)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


_predictions: dict[object, Prediction] = {}


def predict(operator: Operator, args: Arguments, kwargs: Keywords) -> Prediction:
    """Raises what the meta kernel raises. The layers of a model repeat, so most calls are known."""
    key = (operator, _key(args), _key(tuple(kwargs.items())), torch.get_default_dtype())
    if (prediction := _predictions.get(key)) is None:
        prediction = _predictions[key] = _run_on_meta(operator, args, kwargs)
    return prediction


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple([_key(item) for item in value])
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _run_on_meta(operator: Operator, args: Arguments, kwargs: Keywords) -> Prediction:
    args, kwargs = tree_map(_to_meta, (args, kwargs))
    if any(
        argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments
    ):
        kwargs["device"] = torch.device("meta")
    inputs = tensors_in((args, tuple(kwargs.values())))
    storages = {tensor.untyped_storage()._cdata: index for index, tensor in enumerate(inputs)}

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        storage = value.untyped_storage()
        index = storages.get(storage._cdata)
        return Output(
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
    return Prediction(
        result, tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, Output))
    )


def _grouped_mm(left: Tensor, right: Tensor, *rest: Any) -> Tensor:
    """The meta kernel takes only bf16, though the real ones take any precision."""
    if right.ndim == 3:
        return left.new_empty(*left.shape[:-1], right.shape[-1])
    groups = (len(rest[0]),) if left.ndim == 2 else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value
