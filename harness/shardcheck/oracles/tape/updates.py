"""Steps the program's own optimizers on whole tensors, for jobs that have no reference.

Each step starts from the run's weights and gradients. Only the optimizer's state is the replay's.
"""

import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.trace import Comparison, Difference
from shardcheck.oracles.reference import tolerance
from shardcheck.oracles.tape.graph import CannotFollow, Held, OptimizerCall, StepTape
from shardcheck.patching import override, returning
from shardcheck.record.arrays import as_array, assign, norm


def act_as_one_rank() -> None:
    """Lets an optimizer that was written for shards run on whole tensors."""
    for name in ("to_local", "full_tensor"):
        override(Tensor, name, lambda tensor: tensor, is_new=True)
    override(Tensor, "_local_tensor", property(Tensor.detach), is_new=True)
    override(dist, "all_reduce", returning(None))


class WholeOptimizers:
    def __init__(self) -> None:
        # By rank and FQN. Each rank's optimizers are rebuilt apart, as a stage has its own.
        self._weights: dict[tuple[int, str], nn.Parameter] = {}
        self._optimizers: dict[tuple[int, object], Optimizer] = {}
        self._largest_update: dict[tuple[int, str], float] = {}

    def compare(self, step: int, tapes: Sequence[StepTape]) -> Comparison:
        differences: dict[str, Difference] = {}
        compared: set[str] = set()
        for rank, tape in enumerate(tapes):
            for call in tape.optimizers:
                found = dict(self._differences(rank, call, tapes))
                wrong = {name: each for name, each in found.items() if not each.is_noise}
                if wrong and not call.is_plain:
                    raise CannotFollow(
                        f"{call.name} communicates, draws random numbers or is wrapped"
                    )
                compared.update(found)
                # Stages may share a name, and then a wrong one must not be overwritten.
                differences = found | differences | wrong
        return Comparison("update", step, len(compared), differences)

    def _differences(
        self, rank: int, call: OptimizerCall, tapes: Sequence[StepTape]
    ) -> Iterator[tuple[str, Difference]]:
        """The first rank that holds a parameter speaks for all, hyperparameters included."""
        own = tapes[rank].parameters
        names = [name for group in call.groups for name in group if own[name].weight is not None]
        ranks = {name: own[name].spread_over or (rank,) for name in names}
        if rank not in {each[0] for each in ranks.values()}:
            return
        if any(name not in tapes[each].parameters for name in names for each in ranks[name]):
            raise CannotFollow("the ranks have different names for one parameter")
        shards = {name: [tapes[each].parameters[name] for each in ranks[name]] for name in names}
        before = {name: self._load(rank, name, shards[name]) for name in names}
        optimizer = self._step(rank, call)
        for name in names:
            if ranks[name][0] == rank:
                ours, theirs = self._weights[rank, name].detach(), _whole(shards[name], "updated")
                update = norm(as_array(ours - before[name]))
                largest = max(update, self._largest_update.get((rank, name), 0))
                self._largest_update[rank, name] = largest
                noise = tolerance.optimizer_noise(optimizer)
                allowed = tolerance.update_tolerance(0.0, largest, ours.dtype, noise)
                last_bits = tolerance.last_bits(ours.dtype) * ours.abs()
                distance = norm(as_array(((theirs - ours).abs() - last_bits).clamp(min=0)))
                # An update that rounding would hide proves nothing, and counts as none.
                size = update if update > 2 * norm(as_array(last_bits)) else 0.0
                yield name, Difference(distance, allowed, size, math.nan, math.nan)

    def _load(self, rank: int, name: str, shards: Sequence[Held]) -> Tensor:
        if any(held.is_rewritten for held in shards):
            raise CannotFollow("the program rewrites its gradients")
        if any(held.weight is None or held.updated is None or held.obstacle for held in shards):
            raise CannotFollow(f"not every rank's part of {name} was seen")
        values = _whole(shards, "weight")
        weight = self._weights.setdefault((rank, name), nn.Parameter(values.clone()))
        weight.data.copy_(values)
        has_gradient = any(held.received is not None for held in shards)
        weight.grad = _whole(shards, "received") if has_gradient else None
        return values

    def _step(self, rank: int, call: OptimizerCall) -> Optimizer:
        key = rank, tuple(map(tuple, call.groups))
        if call.pickled is None:
            raise CannotFollow(f"{call.name} cannot be copied to another process")
        if call.has_state and key not in self._optimizers:
            raise CannotFollow(f"{call.name} has state from before the first step")
        try:
            kind, attributes, groups = pickle.loads(call.pickled)
            for group, names in zip(groups, call.groups, strict=True):
                group["params"] = [
                    self._weights[rank, n] for n in names if (rank, n) in self._weights
                ]
            earlier = self._optimizers.get(key)
            optimizer: Any = object.__new__(kind)
            Optimizer.__init__(optimizer, groups, attributes["defaults"])
            vars(optimizer).update(attributes, state=(earlier or optimizer).state)
            optimizer.step()
        except Exception as error:  # It is the user's code, without the ranks that it expects.
            raise CannotFollow(f"{call.name} fails on whole tensors ({error!r:.200})") from None
        self._optimizers[key] = optimizer
        stepped: Optimizer = optimizer
        return stepped


def _whole(shards: Sequence[Held], which: Literal["weight", "received", "updated"]) -> Tensor:
    """Puts the ranks' parts of a tensor together. Of replicas, the first rank's counts."""
    first, like = shards[0], shards[0].weight
    assert like is not None
    flat = np.zeros(math.prod(first.shape), as_array(like).dtype)
    whole = first.region.shaped(flat, first.shape)
    for held in reversed(shards):
        if (local := getattr(held, which)) is not None and local.numel():
            part = held.region.of(whole)
            part[...] = as_array(local).reshape(part.shape)
    result = torch.empty(first.shape, dtype=like.dtype, device=like.device)
    assign(result, np.ascontiguousarray(whole))
    return result
