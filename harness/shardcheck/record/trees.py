"""Tensors in nested containers."""

from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.distributed.utils import _apply_to_tensors
from torch.utils import _pytree


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, UserDict):  # Such as a tokenizer's `BatchEncoding`.
            return type(leaf)(map_tensors(function, dict(leaf)))
        return _apply_to_tensors(function, leaf)

    return _pytree.tree_map(map_leaf, tree)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, dict | UserDict):
        yield from tensors_in(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from tensors_in(branch)
    elif is_dataclass(tree) and not isinstance(tree, type):
        yield from tensors_in([getattr(tree, field.name, None) for field in fields(tree)])


def zip_tensors(function: Callable[[Sequence[Tensor]], Tensor], trees: Sequence[Any]) -> Any:
    """The first tree, with each tensor replaced by `function` of it and its counterparts."""
    columns = zip(*map(tensors_in, trees), strict=True)
    results = {id(column[0]): function(column) for column in columns}
    return map_tensors(lambda tensor: results[id(tensor)], trees[0])
