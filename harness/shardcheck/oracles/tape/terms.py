"""Finds the terms of a loss, and how much each of their tokens weighs.

A term is a scalar from which the loss is reached through sums and constant factors alone, and that
is not such a sum of other terms. Its gradient is then its weight, however the program got to it.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardcheck.oracles.tape.graph import Input, Operator
from shardcheck.record.operators import by_name

_MEAN = 1  # `Reduction::Mean` in ATen.
# Autograd's nodes whose output is linear in each input, by the start of their names.
_LINEAR = re.compile(
    "(Add|AsStrided|Cat|Clone|Expand|Mean|NanToNum|Neg|Permute|Select|SplitWithSizes|Stack|Sub|Sum"
    "|ToCopy|UnsafeView|View|Where)Backward"
)


class Scalar(NamedTuple):
    node: Operator
    value: Tensor
    tokens: int
    """How many losses it adds up, not counting those that were masked."""
    is_mean: bool


class Scalars:
    """The scalars that a replay has computed."""

    def __init__(self) -> None:
        self._found: dict[Any, Scalar] = {}

    def add(self, node: Operator, inputs: Sequence[Tensor], output: Tensor) -> None:
        if output.numel() == 1 and output.grad_fn is not None:
            self._found[output.grad_fn] = Scalar(node, output, *_tokens(node, inputs))

    def terms_of(self, losses: Sequence[Tensor]) -> list[Scalar]:
        sys.setrecursionlimit(1_000_000)  # A loss may be the sum of thousands of scalars.
        known: dict[Any, dict[Any, None]] = {}

        def terms(function: Any) -> dict[Any, None]:
            if function not in known:
                found: dict[Any, None] = {}
                for source in _linear_sources(function):
                    found |= terms(source)
                known[function] = found or ({function: None} if function in self._found else {})
            return known[function]

        functions = [each for loss in losses if loss.grad_fn for each in terms(loss.grad_fn)]
        return [self._found[function] for function in dict.fromkeys(functions)]


def _linear_sources(function: Any) -> list[Any]:
    name = function.name()
    sources = [source for source, _ in function.next_functions if source is not None]
    is_scaled = name.startswith("MulBackward") and len(sources) == 1
    is_divided = name.startswith("DivBackward") and sources == [function.next_functions[0][0]]
    return sources if is_scaled or is_divided or _LINEAR.match(name) else []


def _tokens(node: Operator, inputs: Sequence[Tensor]) -> tuple[int, bool]:
    name, overload = node.name
    if name == "sum":
        return int(torch.count_nonzero(inputs[0])), False
    if name == "mean":
        return inputs[0].numel(), True
    op = getattr(getattr(torch.ops.aten, name), overload or "default", None)
    arguments = {each.name: each.default_value for each in op._schema.arguments} if op else {}
    if "reduction" not in arguments:
        return 1, True
    given = arguments | by_name(op, node.args, node.kwargs)
    is_mean = given["reduction"] == _MEAN
    if "ignore_index" not in given:
        return inputs[0].numel(), is_mean
    if is_mean and isinstance(given["weight"], Input):
        return 1, True  # The classes have weights of their own.
    return int((inputs[given["target"].position] != given["ignore_index"]).sum()), is_mean
