"""Plain data parallelism for the reference run, with the precision policy that FSDP was given.

DDP would not do: it crashes on unused parameters, and does not round as FSDP does.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardcheck.data.events import Collective, Ending, Transfer
from shardcheck.data.facts import ParamsWithGrad, Unmirrored
from shardcheck.launch.groups import cpu_group, group_for
from shardcheck.launch.rank import Rank
from shardcheck.oracles.reference.dtensor_facade import DTensorFacade
from shardcheck.oracles.reference.hollow import HollowUnit, hollow_out_fsdp
from shardcheck.parallel import current_topology
from shardcheck.parallel.parameters import LocalParameter, Slot, put_in
from shardcheck.record.arrays import as_array, bucketed, is_packed, norm
from shardcheck.record.autograd import in_backward
from shardcheck.record.inventory import Inventory
from shardcheck.record.oracle import Oracle


@dataclass(eq=False)
class Replica:
    """One unsharded parameter of the reference, and its gradient on the way to being averaged.

    The master is the parameter that the optimizer holds, like FSDP's sharded parameter.
    """

    parameter: LocalParameter
    unit: HollowUnit | None
    copy: nn.Parameter | None = None
    """The master in the compute dtype and on the compute device, if either differs."""
    displaced: nn.Parameter | None = None
    """The master, while the module holds the copy."""
    earlier: Tensor | None = None
    """The averaged gradient of earlier backward passes, set aside during this one."""
    pending: Tensor | None = None
    """This rank's gradient that has not been averaged yet."""
    pending_norm: float = 0.0
    """The sum of the norms of the gradients that make up `pending`."""
    summands: float = 0.0
    """The mean over ranks of `pending_norm`, when it was last averaged."""

    def __post_init__(self) -> None:
        settings = self.unit.shell.settings if self.unit else None
        self.is_fsdp1 = settings is not None and settings.version == 1
        self._param_dtype = settings.param_dtype if settings else None
        self._reduce_dtype = settings.reduce_dtype if settings else None

    @property
    def master(self) -> Tensor:
        return self.parameter.handle if self.displaced is None else self.displaced

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._dtype_or_own(self._param_dtype)

    @property
    def reduce_dtype(self) -> torch.dtype:
        return self._dtype_or_own(self._reduce_dtype)

    @property
    def compute_device(self) -> torch.device:
        return self.unit.shell.compute_device if self.unit else self.master.device

    def _dtype_or_own(self, name: str | None) -> torch.dtype:
        own = self.master.dtype
        # FSDP casts packed bytes as if they were numbers, which destroys them.
        holds_numbers = own.is_floating_point and not is_packed(self.parameter)
        return getattr(torch, name) if name and holds_numbers else own

    def unshard(self) -> None:
        """Puts the copy into the module, where FSDP would put the unsharded parameter."""
        master = self.master
        dtype, device = self.compute_dtype, self.compute_device
        if self.displaced is not None or (dtype, device) == (master.dtype, master.device):
            return
        if self.copy is None:
            with torch.inference_mode(False):
                empty = torch.empty_like(master, dtype=dtype, device=device)
                self.copy = nn.Parameter(empty, requires_grad=False)
        # Like FSDP's, the copy outlives a change of `requires_grad`: a graph may still refer to it.
        self.copy.requires_grad_(master.requires_grad)
        if master.requires_grad and not self.copy._backward_hooks:
            for hook in (master._backward_hooks or {}).values():
                self.copy.register_hook(hook)
        self.copy.data.copy_(master.detach())
        assert isinstance(master, nn.Parameter)
        self.displaced = master
        for slot in self.parameter.slots:
            put_in(slot, self.copy)

    def reshard(self) -> None:
        if self.displaced is not None:
            for slot in self.parameter.slots:
                put_in(slot, self.displaced)
            self.displaced = None

    def collect(self) -> None:
        """Move what backward has just computed to `pending`."""
        # Under `no_sync`, FSDP1 accumulates in the compute dtype and FSDP2 in the reduce dtype.
        dtype = self.compute_dtype if self.is_fsdp1 else self.reduce_dtype
        for tensor in (self.copy, self.master):
            if tensor is not None and (gradient := tensor.grad) is not None:
                gradient = gradient.to(self.compute_device, dtype)
                self.pending_norm += norm(as_array(gradient))
                self.pending = gradient if self.pending is None else self.pending + gradient
                tensor.grad = None
        self.master.grad, self.earlier = self.earlier, None

    def take_pending(self) -> Tensor:
        gradient = torch.zeros_like(self.master) if self.pending is None else self.pending
        self.pending, self.pending_norm = None, 0.0
        return gradient.to_dense().to(self.compute_device, self.reduce_dtype).reshape(-1)

    def accumulate(self, averaged: Tensor) -> None:
        master = self.master
        averaged = averaged.view(master.shape).to(master.device, master.dtype)
        master.grad = averaged if master.grad is None else master.grad.add_(averaged)
        if self.copy is not None:
            # Autograd accumulated into the copy, and so has not run the master's hooks.
            for hook in (master._post_accumulate_grad_hooks or {}).values():
                hook(master)


class Replicas(Oracle):
    """Trains the hollow model. See [Note: The hollow reference]."""

    needs_weights = False  # The follower has compared the weights by the end of each step.

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.by_name: dict[str, Replica] = {}
        # The FQNs that have had a gradient on some rank, and those that had one on only some.
        self._with_grad: set[str] = set()
        self._uneven: set[str] = set()
        self._last_emitted: ParamsWithGrad | None = None
        self._members: dict[HollowUnit, list[Replica]] = defaultdict(list)
        self.units = hollow_out_fsdp(self._unshard, self._reshard)
        self.facade = DTensorFacade(self.units)
        # Whether the latest backward left some gradients unaveraged, as under `no_sync`.
        self._is_deferred = False

    def _give_up(self, reason: str) -> NoReturn:
        self._rank.emit(Unmirrored(reason))
        self._rank.end(Ending("finished"))

    def before_call(self, call: Collective | Transfer) -> None:
        if isinstance(call, Transfer):
            settings = (unit.shell.settings for unit in self.units.values())
            if {each.shards * each.replicas for each in settings} != {self._rank.world_size}:
                self._give_up("the ranks hold different stages of a pipeline")

    def before_new_model(self) -> None:
        for unit in self.units.values():
            unit.restore_ties()
            unit.move_to_storage_device()

    def track(self, inventory: Inventory) -> None:
        handles = (parameter.handle for parameter in inventory.parameters.values())
        if inventory.units or any(isinstance(handle, DTensor) for handle in handles):
            self._give_up("the model is sharded by more than FSDP, as in tensor parallelism")
        # A tie across units stays a tie: its first owner serves every module that uses it.
        owners: dict[Slot, HollowUnit] = {}
        for unit in reversed(self.units.values()):
            owners.update(dict.fromkeys(unit.slots, unit))
        # A second model may be found while the first one's gradients are still under way.
        known = {replica.parameter.slots[0]: replica for replica in self.by_name.values()}
        self.by_name.clear()
        self._members.clear()
        for name, parameter in inventory.parameters.items():
            units = [owners[slot] for slot in parameter.slots if slot in owners]
            replica, owner = known.get(parameter.slots[0]), units[0] if units else None
            if replica is None or replica.unit is not owner:
                replica = Replica(parameter, owner)
            self.by_name[name], replica.parameter = replica, parameter
            for unit in set(units):
                self._members[unit].append(replica)

    def _unshard(self, unit: HollowUnit) -> None:
        if not self.by_name and unit not in self._members:
            # The program calls `unshard` before its first forward.
            self._members[unit] = [Replica(LocalParameter([slot]), unit) for slot in unit.slots]
        for replica in self._members[unit]:
            replica.unshard()

    def _reshard(self, unit: HollowUnit) -> None:
        for replica in self._members[unit]:
            replica.reshard()

    def _reshard_all(self) -> None:
        for unit in self._members:
            self._reshard(unit)

    before_fsdp = before_forward = after_evaluation = _reshard_all

    def before_backward(self) -> None:
        for replica in self.by_name.values():
            replica.earlier, replica.master.grad = replica.master.grad, None
            replica.unshard()  # For recomputation inside a unit.

    def after_backward(self) -> list[str]:
        self._reshard_all()
        for replica in self.by_name.values():
            replica.collect()
        units = {replica.unit for replica in self.by_name.values()}
        syncs: dict[HollowUnit | None, bool] = {unit: unit.shell.syncs for unit in units if unit}
        self._is_deferred = not all(syncs.values())
        # Parameters outside all units are averaged whenever any unit's are.
        syncs[None] = not syncs or any(syncs.values())
        due = [name for name, replica in self.by_name.items() if syncs[replica.unit]]
        self._average(due)
        self._emit_params_with_grad()
        return list(self.by_name.keys() - due)

    def before_update(self, optimizer: Optimizer) -> None:
        """Averages what `no_sync` has left, since a correct update uses averaged gradients."""
        if in_backward():
            self._give_up("the optimizer steps inside backward")
        self._reshard_all()
        if self._is_deferred:
            self._average(list(self.by_name))
            self._is_deferred = False
        self._emit_params_with_grad()

    def _emit_params_with_grad(self) -> None:
        fact = ParamsWithGrad(frozenset(self._with_grad), frozenset(self._uneven))
        if fact != self._last_emitted:
            self._last_emitted = fact
            self._rank.emit(fact)

    def _average(self, names: list[str]) -> None:
        if not names:
            return
        replicas = [self.by_name[name] for name in names]
        # Summed over ranks: how many ranks have a gradient, and the norms of those gradients.
        rows = [(replica.pending is not None, replica.pending_norm) for replica in replicas]
        totals = torch.tensor(rows, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=cpu_group())
        divisor = self._divisor()
        groups: dict[tuple[object, ...], list[Replica]] = defaultdict(list)
        for name, replica, (holders, norms) in zip(names, replicas, totals.tolist(), strict=True):
            if holders:
                self._with_grad.add(name)
                if holders < self._rank.world_size:
                    self._uneven.add(name)
                replica.summands = norms / divisor
                key = replica.reduce_dtype, replica.is_fsdp1, replica.compute_device
                groups[key].append(replica)
        for group in groups.values():
            for bucket in bucketed(group, lambda replica: replica.master.numel()):
                _all_reduce(bucket, divisor)

    def _divisor(self) -> float:
        """What the sum of the gradients is divided by: normally the number of ranks.

        If every trainable unit has a custom divide factor, the user means it, and the most common
        factor is used.
        """
        ranks = current_topology().data_parallel_size
        trained = (each for each in self.by_name.values() if each.master.requires_grad)
        units = dict.fromkeys(replica.unit for replica in trained)
        factors = [unit.shell.settings.divide_factor or ranks for unit in units if unit]
        return ranks if not factors or ranks in factors else statistics.mode(factors)


def _all_reduce(bucket: list[Replica], divisor: float) -> None:
    flat = torch.cat([replica.take_pending() for replica in bucket])
    predivide = 1
    # Where fp16 could overflow, FSDP divides by about the divisor's square root before it sums.
    if bucket[0].is_fsdp1 or flat.dtype == torch.float16:
        while divisor % predivide == 0 and divisor / predivide > predivide:
            predivide *= 2
    dist.all_reduce(flat.div_(predivide), group=group_for(flat))
    parts = flat.div_(divisor / predivide).split([replica.master.numel() for replica in bucket])
    for replica, averaged in zip(bucket, parts, strict=True):
        replica.accumulate(averaged)
