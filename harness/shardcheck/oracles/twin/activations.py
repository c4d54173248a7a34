"""Compares what the ranks hold of an activation with the twin's whole one.

Between two layers an activation is often a plain tensor, and nothing says how it is split. So every
way to join the ranks' pieces is tried, and a difference counts only if no layout explains it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Agreement:
    """With neither field set, the layout is not known, and nothing has been shown."""

    joined: Tensor | None = None
    """The ranks' activation, if it is the twin's but for rounding."""
    distance: float | None = None
    """If it is another one: the least distance under any layout, relative to the norm."""


def compare(
    pieces: Sequence[Tensor], ranks: int, ours: Tensor, tolerance: float, order: Tensor | None
) -> Agreement:
    """`order` is another order that the features may have, after a fused layer."""
    if not ours.is_floating_point() or any(each.isnan().any() for each in (*pieces, ours)):
        return Agreement()
    layouts = list(_layouts(pieces, ranks, ours.shape))
    if order is not None and ours.shape[-1:] == order.shape:
        layouts += [each[..., order] for each in layouts]
    distances = []
    for joined in layouts:
        distances.append(relative_distance(joined, ours))
        if distances[-1] <= tolerance:
            return Agreement(joined=joined)
    if len(pieces) > 1 and all(piece.shape == ours.shape for piece in pieces):
        total = torch.stack(list(pieces)).sum(0)  # Each rank may hold a partial sum.
        return Agreement(joined=total if relative_distance(total, ours) <= tolerance else None)
    if not layouts or any(_has_same_rows(each, ours, tolerance) for each in layouts):
        return Agreement()
    return Agreement(distance=min(distances))


def _layouts(pieces: Sequence[Tensor], ranks: int, shape: torch.Size) -> Iterator[Tensor]:
    if len(pieces) == 1:
        if pieces[0].shape == shape:
            yield pieces[0]
            return
        pieces = [pieces[0]] * ranks
    if any(piece.ndim != len(shape) for piece in pieces):
        return
    for dim, size in enumerate(shape):
        others = {piece.shape[:dim] + piece.shape[dim + 1 :] for piece in pieces}
        is_covered = sum(piece.shape[dim] for piece in pieces) == size
        if is_covered and others == {shape[:dim] + shape[dim + 1 :]}:
            yield torch.cat(list(pieces), dim)


def relative_distance(theirs: Tensor, ours: Tensor) -> float:
    if torch.equal(theirs, ours):
        return 0.0
    theirs, ours = _finite(theirs), _finite(ours)
    scale = max(_norm(theirs), _norm(ours))
    return _norm(theirs - ours) / scale if scale else 0.0


def _has_same_rows(theirs: Tensor, ours: Tensor, tolerance: float) -> bool:
    """Shards of a sequence that are flattened with the batch give the tokens in another order."""
    width = ours.shape[-1] if ours.ndim > 1 else 1
    theirs, ours = _finite(theirs).reshape(-1, width), _finite(ours).reshape(-1, width)
    for row in theirs[:: math.ceil(len(theirs) / _SAMPLED_ROWS)]:
        nearest = ours[torch.linalg.vector_norm(ours - row, dim=1).argmin()]
        if relative_distance(row, nearest) > tolerance:
            return False
    return True


def _finite(tensor: Tensor) -> Tensor:
    """Masked logits are infinite."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0.0, 0.0, 0.0)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
