"""How a program guards against large gradients: its clips, and its loss scalers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardcheck.data.events import Collective
from shardcheck.data.schedule import Clipped, OverflowChecked
from shardcheck.parallel.parameters import LocalParameter, local_part
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import current_user_line, stack
from shardcheck.record.probes.numbers import as_number
from shardcheck.record.probes.probe import Probe
from shardcheck.record.probes.shares import ranks_of


class ClippingProbe(Probe):
    """Notes by which norm torch clips. Ranks that hold parts of one model must agree on it."""

    def set_up(self) -> None:
        self._owners: dict[int, list[str]] | None = None
        # `clip_grad_norm_` looks the first of these up at each call, however it was imported.
        patch(nn.utils.clip_grad, "_clip_grads_with_norm_", self._clip)
        patch(nn.utils, "clip_grads_with_norm_", self._clip)

    def after_backward(self) -> None:
        self._owners = None

    def _clip(
        self,
        original: Function,
        /,
        parameters: Any,
        max_norm: Any,
        total_norm: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        result = original(parameters, max_norm, total_norm, *args, **kwargs)
        if not torch.compiler.is_compiling():
            with self.own_code():
                self._note(parameters, as_number(max_norm), total_norm)
        return result

    def _note(self, parameters: list[Tensor], max_norm: float | None, total_norm: object) -> None:
        owners = self._names_by_address()
        addresses = {_address(each.grad) for each in parameters} & owners.keys()
        names = frozenset(name for address in addresses for name in owners[address])
        if names and max_norm is not None:
            mesh = ranks_of(total_norm) if isinstance(total_norm, DTensor) else frozenset()
            is_of_all, norm = len(addresses) == len(owners), as_number(total_norm)
            line = current_user_line()
            self.emit(Clipped(self.step, names, is_of_all, max_norm, norm, mesh, line))

    def _names_by_address(self) -> dict[int, list[str]]:
        """Gradients are known by their memory, as a program may hand torch views of its shards."""
        if self._owners is None:
            self._owners = {}
            for name, parameter in self.inventory.parameters.items():
                if _has_own_gradient(parameter):
                    self._owners.setdefault(_address(parameter.handle.grad), []).append(name)
            self._owners.pop(0, None)
        return self._owners


def _has_own_gradient(parameter: LocalParameter) -> bool:
    """Under FSDP1 a rank may hold nothing of a parameter, or a gradient that is not yet reduced."""
    if isinstance(parameter.handle, DTensor):  # Asking for its gradient could be a collective.
        return True
    gradient = parameter.gradient()
    return gradient is not None and gradient.numel() > 0


def _address(gradient: Tensor | None) -> int:
    if gradient is None or gradient.layout != torch.strided or not gradient.numel():
        return 0
    return local_part(gradient).data_ptr()


@dataclass
class _Flag:
    """A scaler's flag of overflow for one optimizer, from its making until the step."""

    is_for_fused: bool
    tensors: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    shared_in: set[tuple[int, ...]] = field(default_factory=set)
    other_groups: set[tuple[int, ...]] = field(default_factory=set)
    """Those of the collectives that came meanwhile, and did not carry the flag itself."""

    def is_replaced_by(self, tensors: list[Tensor]) -> bool:
        before = list(zip(map(id, self.tensors), self.versions, strict=True))
        return before != [(id(each), each._version) for each in tensors]


class OverflowProbe(Probe):
    """Sees with which ranks a loss scaler shares its flag of overflow."""

    def set_up(self) -> None:
        self._flags: dict[Optimizer, _Flag] = {}
        patch(GradScaler, "_unscale_grads_", self._check)
        patch(ShardedGradScaler, "_unscale_grads_", self._check)
        patch(GradScaler, "step", self._step)

    def _check(
        self, original: Function, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_for_fused = any(frame.f_code.co_name == "_check_inf_per_device" for frame in stack())
        flag = self._flags[optimizer] = _Flag(is_for_fused)
        by_device = original(scaler, optimizer, *args, **kwargs)
        flag.tensors = list(by_device.values())
        flag.versions = [each._version for each in flag.tensors]
        return by_device

    def before_collective(self, call: Collective) -> None:
        if not self._flags:
            return
        # The scaler is among the arguments of its own methods, and the flag among a collective's.
        arguments = set()
        for frame in stack():
            if frame.f_code.co_argcount:
                arguments.add(id(first := frame.f_locals.get(frame.f_code.co_varnames[0])))
                if isinstance(first, Optimizer | GradScaler):
                    break
        for flag in self._flags.values():
            is_shared = isinstance(first, GradScaler) or arguments & set(map(id, flag.tensors))
            (flag.shared_in if is_shared else flag.other_groups).add(call.members)

    def _step(
        self, original: Function, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(scaler, optimizer, *args, **kwargs)
        if flag := self._flags.pop(optimizer, None):
            with self.own_code():
                used = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
                # A program that writes the flag itself may have got it from any collective.
                if flag.is_replaced_by(list(used.values())):
                    flag.shared_in |= flag.other_groups
                names, groups = frozenset(self.inventory.held_by(optimizer)), flag.shared_in
                kind, line = type(scaler).__name__, current_user_line()
                fact = OverflowChecked(kind, names, frozenset(groups), line, flag.is_for_fused)
                self.emit_once(fact)
        return result

    def before_backward(self) -> None:
        self._flags.clear()
