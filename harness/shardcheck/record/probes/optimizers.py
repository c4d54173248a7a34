"""Which tensors the optimizers hold, and what becomes of their updates."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.facts import OptimizerSeen, RoundedAwayUpdates, Unfrozen, Wrapped
from shardcheck.data.finding import Location
from shardcheck.patching.user_code import current_user_line, is_called_from
from shardcheck.record.probes.probe import Probe


class OptimizerProbe(Probe):
    """Describes each optimizer at its first update, and again if it gains or loses tensors."""

    def set_up(self) -> None:
        self._wraps = 0
        self._is_first_wrap = True
        # For each optimizer: the line that built it, and how often FSDP had been applied by then.
        self._built: WeakKeyDictionary[Optimizer, tuple[Location | None, int]] = WeakKeyDictionary()
        self._sizes: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        if self._is_first_wrap:
            self.emit(Wrapped(current_user_line(), is_called_from("accelerate.")))
        self._wraps, self._is_first_wrap = self._wraps + 1, False

    def after_step(self) -> None:
        self._is_first_wrap = True  # Of a model that may come next.

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._built[optimizer] = current_user_line(), self._wraps

    def before_update(self, optimizer: Optimizer) -> None:
        groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
        if self._sizes.get(optimizer) == len(groups):
            return
        self._sizes[optimizer] = len(groups)
        handles = {name: each.handle for name, each in self.inventory.parameters.items()}
        live = set(handles.values())
        others = [tensor for tensor in groups if tensor not in live and tensor.requires_grad]
        location, wraps = self._built.get(optimizer, (None, self._wraps))
        held = {name: groups[handle] for name, handle in handles.items() if handle in groups}
        seen = OptimizerSeen(
            kind=type(optimizer).__name__,
            built_at=location,
            built_before_fsdp=wraps < self._wraps,
            settings={name: hyperparameters(group) for name, group in held.items()},
            orphans=sum(tensor.grad is None for tensor in others),
        )
        self.emit_once(seen)


def hyperparameters(group: dict[str, object]) -> dict[str, object]:
    # These options choose an implementation, which may rightly depend on the kind of tensor.
    skipped = ("foreach", "fused", "capturable")
    return {
        key: value
        for key, value in group.items()
        if isinstance(value, int | float | tuple) and key not in skipped
    }


class UnfreezeProbe(Probe):
    """Sees parameters that were frozen at their first forward and become trainable later."""

    def set_up(self) -> None:
        self._frozen: list[str] = []
        self._has_run: set[str] = set()

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None:
        self._frozen, self._has_run = [], set()

    def before_forward(self) -> None:
        new = [name for name in self.inventory.parameters if name not in self._has_run]
        self._has_run.update(new)
        self._frozen += [name for name in new if not self._is_trainable(name)]
        self.before_backward()

    def before_backward(self) -> None:
        # The root unit stays unsharded after forward. A change to `requires_grad` at that time is
        # lost when the unit reshards, so it must be seen before backward.
        present = (name for name in self._frozen if name in self.inventory.parameters)
        if thawed := tuple(filter(self._is_trainable, present)):
            self._frozen = [name for name in self._frozen if name not in thawed]
            self.emit_once(Unfrozen(thawed, self.step))

    def _is_trainable(self, name: str) -> bool:
        parameter = self.inventory.parameters[name]
        # After a forward without backward, the module may still hold the unsharded parameter.
        in_module = (getattr(*slot, None) for slot in parameter.slots)
        thawed = any(isinstance(each, nn.Parameter) and each.requires_grad for each in in_module)
        return parameter.handle.requires_grad or thawed


class RoundingProbe(Probe):
    """Counts the elements of 16-bit weights whose updates have all been rounded away."""

    def set_up(self) -> None:
        self._initial: dict[str, Tensor] = {}
        # Masks of the elements that have ever had a gradient, and of those that have ever changed.
        self._pushed: dict[str, Tensor] = {}
        self._moved: dict[str, Tensor] = {}
        # How far a warm-up has come: the highest rate so far, over the scheduler's base rate.
        self._warmth = 0.0

    def start(self) -> None:
        self.set_up()
        for name, parameter in self.inventory.parameters.items():
            weight = parameter.weight()
            if parameter.handle.requires_grad and weight.dtype in (torch.bfloat16, torch.float16):
                self._initial[name] = weight.clone()
                self._pushed[name] = torch.zeros_like(weight, dtype=torch.bool)
                self._moved[name] = torch.zeros_like(weight, dtype=torch.bool)

    def before_update(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if self._pushed else ():
            base = float(group.get("initial_lr", 0))
            self._warmth = max(self._warmth, float(group["lr"]) / base if base else 1.0)
        for name, pushed in self._pushed.items():
            if (gradient := self.inventory.parameters[name].gradient()) is not None:
                pushed |= gradient != 0

    def after_step(self) -> None:
        for name, first in self._initial.items():
            self._moved[name] |= self.inventory.parameters[name].weight() != first
        counts, reach = {}, self._reach_after_warming_up()
        for name, pushed in self._pushed.items():
            stuck = pushed & ~self._moved[name] & (self._initial[name].abs() >= reach)
            counts[name] = int(pushed.sum()), int(stuck.sum())
        if counts:
            self.emit(RoundedAwayUpdates(counts))

    def _reach_after_warming_up(self) -> float:
        """Weights below this size may move once the rate is higher. 0 if there is no warm-up.

        Rounding is relative, so the largest weight that an update can move grows with the rate.
        """
        if not 0 < self._warmth < 1:
            return 0.0
        moved = (first[self._moved[name]].abs() for name, first in self._initial.items())
        return max((float(each.max()) for each in moved if each.numel()), default=0) / self._warmth
