"""Questions about an operator's arguments, and about the tensors among them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in an operator's arguments or results, which nest only in lists and tuples."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    for item in value if isinstance(value, list | tuple) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_of(item)
    return found


def by_name(op: Any, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The arguments that an in-place or `out=` operator writes to."""
    written = mutable_arguments(op)
    return tensors_of([args[at] if at < len(args) else kwargs.get(name) for at, name in written])


@functools.cache
def mutable_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(at, arg.name) for at, arg in arguments if arg.alias_info and arg.alias_info.is_write]


@functools.cache
def out_arguments(op: Any) -> frozenset[str]:
    return frozenset(argument.name for argument in op._schema.arguments if argument.is_out)


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_strided(*tensors: Tensor) -> bool:
    return all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that holds plain tensors, as a DTensor does."""
    return type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors that a wrapper holds, or else the tensor itself."""
    if not is_wrapper(tensor):
        return [tensor]
    attributes = tensors_of([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    return [plain for each in attributes for plain in inner_tensors(each)]


def generator_of(tensor: Tensor) -> torch.Generator:
    index = tensor.device.index if tensor.is_cuda else None
    return torch.default_generator if index is None else torch.cuda.default_generators[index]
