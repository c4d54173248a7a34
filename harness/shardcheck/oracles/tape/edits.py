"""Follows each gradient from the end of backward to the optimizer.

A program may reduce, scale and clip its gradients, or rewrite them on purpose. What it did decides
what they can be compared with, and gives the line to point at.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardcheck.oracles.tape.graph import Edits
from shardcheck.oracles.tape.memory import Memory, extent, storage_id
from shardcheck.patching.user_code import current_user_line, is_called_from
from shardcheck.record.operators import Args, Kwargs, is_differentiable, tensors_of
from shardcheck.record.oracle import coarsest

# Operators after which a gradient is still the same gradient, or a sum of such.
_KEEPS = {"_to_copy", "cat", "clone", "contiguous", "split_with_sizes_copy", "stack", "to"}
_KEEPS |= {"flatten_dense_tensors", "_amp_foreach_non_finite_check_and_unscale"}
_REWRITTEN = Edits(is_rewritten=True)


class GradientEdits:
    def __init__(self, gradients: Iterable[Tensor]) -> None:
        self._memory = Memory[Edits]()
        self._has_taken_norm = False
        self.has_taken_own_norm = False
        """It was taken outside the clips of FSDP1 and accelerate."""
        self._originals: dict[object, tuple[Tensor, Edits]] = {}
        for gradient in gradients:
            if gradient.layout == torch.strided:
                self._memory.write(gradient, Edits())

    def of(self, tensor: Tensor) -> Edits | None:
        """None if the tensor was not made from a gradient."""
        runs = self._memory.under(tensor) if tensor.layout == torch.strided else []
        return _merged([run.record for run in runs])

    def before_writing(self, op: Any, targets: Sequence[Tensor]) -> None:
        """Keeps a gradient that the program has reduced itself, and may now rewrite."""
        name = op._opname.removeprefix("_foreach_").removesuffix("_")
        for target in () if name in ("copy", "div", "mul") else targets:
            if (edits := self.of(target)) and edits.is_reduced and not edits.is_rewritten:
                self._originals[storage_id(target), extent(target)] = target.clone(), edits

    def original(self, gradient: Tensor) -> tuple[Tensor, Edits] | None:
        return self._originals.get((storage_id(gradient), extent(gradient)))

    def operator(self, op: Any, args: Args, kwargs: Kwargs, outputs: Sequence[Tensor]) -> None:
        """`outputs` are the tensors that it has written, or else those that it has returned."""
        if not any(map(self.of, tensors_of((*args, *kwargs.values())))):
            return
        name = op._opname.removesuffix("_")
        if not name.startswith("_foreach_"):
            self._apply(name, args, kwargs, outputs)
            return
        for index, output in enumerate(outputs):
            own = [each[index] if isinstance(each, list | tuple) else each for each in args]
            self._apply(name.removeprefix("_foreach_"), own, kwargs, [output])

    def collective(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
        """Returns whether it is a collective of gradients."""
        if (edits := _merged([edits for edits in map(self.of, inputs) if edits])) is None:
            return False
        # Clipping before the sum clips each rank's own gradient, which may be meant.
        is_rewritten = edits.is_rewritten or edits.clip != 1
        location = current_user_line()
        edits = replace(edits, is_reduced=True, reduced_at=location, is_rewritten=is_rewritten)
        for output in outputs:
            self._memory.write(output, edits)
        return True

    def _apply(self, name: str, args: Args, kwargs: Kwargs, outputs: Sequence[Tensor]) -> None:
        inputs = tensors_of(args)
        known = [edits for edits in map(self.of, inputs) if edits]
        if not (outputs and (edits := _merged(known))):
            return
        is_reduction = outputs[0].numel() < max(tensor.numel() for tensor in inputs)
        if name == "copy":
            edits = self.of(args[1]) or Edits(is_foreign=True)
        elif name in ("mul", "div") and not kwargs.get("rounding_mode"):
            edits = self._scaled(name, *args[:2]) or _REWRITTEN
        elif name == "add" and len(known) == 2 and kwargs.get("alpha", 1) == 1:
            pass
        elif "norm" in name or (is_reduction and outputs[0].numel() == 1):
            self._has_taken_norm |= is_differentiable(outputs[0])
            self.has_taken_own_norm |= not is_called_from("torch.distributed.fsdp", "accelerate.")
            return
        elif name not in _KEEPS:
            edits = replace(edits, is_rewritten=True)
        for output in filter(is_differentiable, outputs):
            self._memory.write(output, replace(edits, dtype=coarsest(edits.dtype, output.dtype)))

    def _scaled(self, name: str, gradient: Any, by: Any) -> Edits | None:
        """None unless one operand is a gradient, and the other a number."""
        if name == "mul" and isinstance(by, Tensor) and by.ndim > gradient.ndim:
            gradient, by = by, gradient
        edits = self.of(gradient) if isinstance(gradient, Tensor) else None
        if edits is None or (isinstance(by, Tensor) and by.numel() != 1):
            return None
        number = float(by)
        if not (number and math.isfinite(number)):
            return None
        factor = 1 / number if name == "div" else number
        if factor == 1:
            return edits
        edits = replace(edits, scaled_at=current_user_line())
        if self._has_taken_norm and not _is_a_count(factor):
            return replace(edits, clip=edits.clip * factor)
        return replace(edits, factor=edits.factor * factor)


def _is_a_count(factor: float) -> bool:
    """Whether it multiplies or divides by a whole number, as averaging and unscaling do."""
    larger = max(abs(factor), 1 / abs(factor))
    return larger > 1.5 and math.isclose(larger, round(larger), rel_tol=2e-7)


def _merged(found: Sequence[Edits]) -> Edits | None:
    """The edits of several gradients that have been put into one tensor."""
    if len(found) < 2:
        return found[0] if found else None
    is_mixed = len({(edits.factor, edits.clip) for edits in found}) > 1
    first = max(found, key=lambda edits: edits.is_reduced)
    return replace(first, is_rewritten=is_mixed or any(edits.is_rewritten for edits in found))
