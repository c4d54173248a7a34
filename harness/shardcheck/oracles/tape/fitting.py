"""Fits the gradients that the optimizers received to the true ones."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardcheck.data.gradients import Fit, Holder
from shardcheck.oracles.reference.tolerance import kernel_noise
from shardcheck.oracles.tape.graph import Held, StepTape
from shardcheck.oracles.tape.replicas import Replicas, unclipped
from shardcheck.record.oracle import coarsest

MARGIN = 4
"""The run's backward and the replay's round in different orders, and the fitted scale too."""
UNSEEN = "it reaches the loss in a way that the tape did not see"

Gradients = dict[Holder, Tensor]


def _dot(left: Tensor, right: Tensor) -> float:
    dtype = torch.promote_types(left.dtype, torch.float64)
    wide = left.reshape(-1).to(dtype)
    return float(torch.vdot(wide, wide if right is left else right.reshape(-1).to(dtype)).real)


class _Sums:
    """Over all the shards and replicas of one parameter."""

    def __init__(self) -> None:
        self.true = self.received = self.along = self.summands = self.noise = 0.0
        self.numel = 0
        self.twins: set[int] = set()
        self.held: list[Held] = []


def fit_gradients(
    replicas: Replicas, true: Gradients, again: Gradients | None, dtype: torch.dtype
) -> tuple[dict[str, Fit], dict[str, str]]:
    """A `Fit` for each parameter that an optimizer holds, or else the reason why there is none.

    `again` is from a second backward. Its distance from `true` counts as rounding.
    """
    sums: dict[str, _Sums] = defaultdict(_Sums)
    unjudged = {}
    for members in replicas.sets:
        parts = [true[holder] for holder in members if holder in true]
        total = functools.reduce(torch.add, parts) if parts else None
        gaps = [again[holder] - true[holder] for holder in members if again and holder in true]
        noise = functools.reduce(torch.add, gaps) if gaps else None
        for holder in members:
            held, name = replicas.held(holder), holder[1]
            if not held.is_stepped:
                continue
            received = _received(held)
            if reason := _why_unjudged(held, received, total):
                unjudged[name] = reason
                continue
            into = sums[name]
            into.held.append(held)
            into.twins.add(_twins(replicas, members, parts))
            if total is not None:
                into.true += _dot(total, total)
                into.noise += 0.0 if noise is None else _dot(noise, noise)
                into.summands += sum(float(part.norm()) for part in parts) ** 2
                if received is not None:
                    into.received += _dot(received, received)
                    into.along += _dot(received, total)
                into.numel += total.numel()
    numel = sum(each.numel for each in sums.values())
    typical = math.sqrt(sum(each.true for each in sums.values()) / (numel or 1))
    fits = {name: _fit(each, dtype, typical) for name, each in sums.items() if name not in unjudged}
    return fits, unjudged


def _received(held: Held) -> Tensor | None:
    received = unclipped(held)
    if received is None or held.leftover is None:
        return received
    return received - held.leftover * (1 if held.edits.is_rewritten else held.edits.factor)


def _why_unjudged(held: Held, received: Tensor | None, true: Tensor | None) -> str | None:
    if held.obstacle:
        return held.obstacle
    if held.edits.is_rewritten and (held.edits.is_reduced or received is None):
        return "the program rewrites its gradient before it is complete"
    largest_received, largest_true = _largest(received), _largest(true)
    if not (math.isfinite(largest_received) and math.isfinite(largest_true)):
        return "its gradient is not finite"
    # A weight that FSDP gathers along with others is in the graph, even if nothing uses it.
    return UNSEEN if largest_received and not largest_true else None


def _largest(gradient: Tensor | None) -> float:
    """The largest magnitude in it, or NaN if it has one."""
    return float(gradient.abs().max()) if gradient is not None and gradient.numel() else 0.0


def _twins(replicas: Replicas, members: Sequence[Holder], parts: Sequence[Tensor]) -> int:
    """Ranks that drew their shards from one seed compute the same, and look like replicas."""
    if members[0] in replicas.inferred and replicas.hold_equal_models(r for r, _ in members):
        return sum(part.equal(parts[0]) for part in parts) or 1
    return 1


def _fit(sums: _Sums, dtype: torch.dtype, typical: float) -> Fit:
    ratio = sums.along / sums.true if sums.true else 0.0
    stored = (held.received.dtype for held in sums.held if held.received is not None)
    dtype = coarsest(dtype, *stored, *(held.edits.dtype for held in sums.held))
    # A gradient that is truly zero is all noise, which has the size of the model's other gradients.
    floor = torch.finfo(torch.float32).eps * typical * math.sqrt(sums.numel)
    rounding = kernel_noise(dtype) * math.sqrt(sums.summands) + math.sqrt(sums.noise) + floor
    edits = sums.held[0].edits
    return Fit(
        size=math.sqrt(sums.true),
        ratio=ratio,
        residual=math.sqrt(max(0.0, sums.received - ratio * sums.along)),
        tolerance=MARGIN * rounding,
        twins=min(sums.twins),
        factor=1.0 if edits.is_rewritten else edits.factor,
        scaled_at=edits.scaled_at,
        reduced_at=edits.reduced_at,
        is_sharded=math.prod(sums.held[0].region.size) < math.prod(sums.held[0].shape),
    )


def clip_factors(tape: StepTape) -> Mapping[str, float]:
    stepped = ((name, held) for name, held in tape.parameters.items() if held.received is not None)
    return {name: held.edits.clip for name, held in stepped if 0 not in held.region.size}


def whole_norms(replicas: Replicas) -> tuple[float, ...]:
    """The 2-, 1- and maximum norm of what the optimizers got, with replicas counted once."""
    gradients = (replicas.held(members[0]).received for members in replicas.sets)
    present = [gradient for gradient in gradients if gradient is not None]
    return (
        math.sqrt(sum(_dot(gradient, gradient) for gradient in present)),
        sum(float(gradient.abs().sum(dtype=torch.float32)) for gradient in present),
        max(map(_largest, present), default=0.0),
    )
