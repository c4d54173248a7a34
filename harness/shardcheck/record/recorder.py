"""Watches one rank of any training loop from outside.

A step is one or more backward passes followed by one or more optimizer updates. It closes when
the next forward or backward begins, so that whatever the loop does to the weights after the
optimizer still counts as that step's.
"""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardcheck.compat.collectives import Call, calling_unit, watch_collectives
from shardcheck.compat.hooks import listen
from shardcheck.compat.units import dtype_name
from shardcheck.launch.device import device
from shardcheck.launch.events import Collective, Ending
from shardcheck.launch.frames import current_user_line
from shardcheck.launch.rank import Rank
from shardcheck.record import tolerance
from shardcheck.record.facts import Note, Reached, Sent, Unmirrored
from shardcheck.record.inventory import Inventory
from shardcheck.record.ledger import Ledger, gradient_norms
from shardcheck.record.models import Models, outermost
from shardcheck.record.probes import Probes
from shardcheck.record.randomness import random_digest
from shardcheck.record.replicas import Replicas
from shardcheck.record.roles import Moment, Precision, Role
from shardcheck.record.trace import Start

Arguments = ParamSpec("Arguments")

# A loss scaler halves its way down from 2**16 before it takes a step.
_MOST_SKIPPED_STEPS = 32
# The first step also pays for set-up.
_STEADY_STEP = 2


def _watching(
    method: Callable[Concatenate["Recorder", Arguments], None],
) -> Callable[Concatenate["Recorder", Arguments], None]:
    """Ignore data loaders, and never let the program see, or be blamed for, an error of ours."""

    @functools.wraps(method)
    def watch(self: "Recorder", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        # Backward runs in threads of its own on a GPU.
        is_training = self._backward_depth or threading.current_thread() is threading.main_thread()
        if is_training and self.rank.is_this_process:
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                bug = Ending("bug", repr(error), traceback.format_exc())
                self.rank.end(self.rank.fault_of_the_machine(error) or bug)

    return watch


class Recorder:
    def __init__(self, rank: Rank, role: Role, replicas: Replicas | None) -> None:
        self.rank = rank
        self.is_reference = replicas is not None
        self._role, self.replicas = role, replicas
        self._models = Models()
        self._ledger = Ledger()
        self._probes = Probes(rank.emit, self.is_reference)
        self._precision = Precision()
        self._unit_names: dict[object, str] = {}
        self._sent: list[tuple[str, int]] = []
        self._module_depth = self._backward_depth = 0
        self._accumulates = self._evaluates = False
        self._policy_dtypes: list[torch.dtype] = []
        self._scaled: tuple[object, object] = (None, None)
        self._steps = self._skipped = 0
        self._reached: Reached | None = None
        self._optimizers = 0
        self._limit: int | None = None
        listen(self)
        watch_collectives(self._note_collective)

    @property
    def _inventory(self) -> Inventory:
        return self._models.inventory

    # What a program may tell us.

    def stop_after(self, steps: int) -> None:
        """End this rank, wherever the program is, once it has taken that many steps."""
        self._limit = steps

    def name_after(self, model: nn.Module) -> None:
        """Name parameters as this model does, whatever comes to wrap it."""
        self._models.anchor = model

    def note(self, text: str) -> None:
        self.rank.emit(Note(text))

    def cannot_mirror(self, reason: str) -> None:
        self.rank.emit(Unmirrored(reason))

    @_watching
    def watch_model(self, model: nn.Module) -> None:
        """Start from the weights as they are now, without waiting for a call."""
        self._models.forget()
        self._add_model(model)

    @_watching
    def close_step(self) -> None:
        if not self._ledger.step.is_complete:
            return
        self._skipped += self._ledger.step.skipped
        if self.replicas:
            self.replicas.looks.share_local_changes()
        moved = self._ledger.movement(self._inventory)
        self._probes.after_step()
        self._role.weights(self._moment(moved, moved))
        noise = tolerance.kernel_noise(self._compute_dtype)
        step = self._ledger.close(self._inventory, moved, noise)
        # The reference's weights have been compared already, and a long run adds up.
        self.rank.emit(replace(step, moved={}, weights={}) if self.is_reference else step)
        self._steps += 1
        if self._steps <= _STEADY_STEP:
            self.rank.emit(Sent(tuple(self._sent)))
        self._sent.clear()
        if self._steps - self._skipped == self._limit or (
            self._limit and self._skipped > _MOST_SKIPPED_STEPS
        ):
            self.rank.end(Ending("finished"))

    def finish(self) -> None:
        if not self._steps and self._ledger.step.losses:
            # It updates the weights by hand, or not at all: the weights will tell which.
            self._ledger.step.updates += 1
        self.close_step()

    def crashed(self, error: BaseException) -> None:
        # The model may be in any state now; the crash itself matters more than its evidence.
        with contextlib.suppress(Exception):
            self._probes.crashed(error)
            self.close_step()

    # What torch tells us.

    @_watching
    def enter_module(self, module: nn.Module, inputs: object) -> None:
        if not (self._module_depth or self._backward_depth):
            self._enter_model(module, inputs)
        self._module_depth += 1
        if torch.is_autocast_enabled(kind := self._device_type):
            self._precision.autocast = torch.get_autocast_dtype(kind)
        self._probes.enter(module, inputs)

    @_watching
    def leave_module(self, module: nn.Module, output: object) -> None:
        self._module_depth -= 1
        self._probes.leave(module, output)
        if not (self._module_depth or self._backward_depth):
            self._probes.after_forward()
            if self.replicas and not torch.is_grad_enabled():
                self.replicas.release_all()

    @_watching
    def before_backward(self, losses: Sequence[Tensor], accumulates: bool) -> None:
        self._backward_depth += 1
        if self._backward_depth > 1:
            return
        self._accumulates = accumulates and bool(self._inventory.parameters)
        if self._accumulates:
            self.close_step()
            loss, scaled = self._scaled
            is_scaled = isinstance(loss, Tensor) and losses[0] is scaled
            self._ledger.step.add_loss([loss] if is_scaled else losses)  # type: ignore[list-item]
            self._probes.before_backward()
            if self.replicas:
                self.replicas.before_backward()

    @_watching
    def after_backward(self, completed: bool) -> None:
        self._backward_depth -= 1
        if self._backward_depth or not (completed and self._accumulates):
            return
        for unit in self._inventory.units:
            unit.wait_for_gradients()
        self._probes.after_backward()
        synced = self.replicas.after_backward() if self.replicas else self._synced_names()
        self._note_reached()
        norms = self._ledger.step.reduced = gradient_norms(self._inventory.parameters)
        self._role.gradients("backward", self._moment(self._trainable(synced), norms))

    @contextlib.contextmanager
    def applying_fsdp(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        self.close_step()
        if self.replicas:
            self.replicas.release_all()
        self._models.forget()
        self._probes.before_fsdp(modules)
        yield
        self._probes.after_fsdp(modules)

    @contextlib.contextmanager
    def emptying(self, module: nn.Module) -> Iterator[None]:
        self._probes.before_to_empty(module)
        yield
        self._probes.after_to_empty(module)

    @_watching
    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._optimizers += 1
        self._probes.optimizer_built(optimizer)
        self.loading_data()

    @_watching
    def loading_data(self) -> None:
        if not self._inventory.parameters:
            self._role.random_point()

    @_watching
    def summed(self, part: Tensor, total: Tensor) -> None:
        if self._ledger.step.losses and not self._ledger.step.is_complete:
            self._role.summed(part, total)

    @_watching
    def before_update(self, optimizer: Optimizer) -> None:
        if self._backward_depth:
            self.cannot_mirror("the optimizer steps inside backward")
        # Loading a checkpoint can step an optimizer before there has been any backward.
        elif self._ledger.step.losses:
            if self.replicas:
                self.replicas.before_update()
                self._note_reached()
            self._probes.before_update(optimizer)
            if noise := tolerance.optimizer_noise(optimizer):
                held = (tensor for group in optimizer.param_groups for tensor in group["params"])
                self._precision.optimizer_noise.update(dict.fromkeys(held, noise))
                self.note(f"{type(optimizer).__name__}'s updates are compared only to {noise:.0%}.")
            norms = gradient_norms(self._inventory.parameters)
            self._ledger.step.applied.update(norms)
            self._role.gradients("step", self._moment(self._trainable(None), norms))

    @_watching
    def after_update(self, optimizer: Optimizer) -> None:
        if self._backward_depth or not self._ledger.step.losses:
            return
        self._ledger.step.updates += 1
        is_last = self._steps - self._skipped + 1 == self._limit
        # A fused optimizer skips by itself, and the scaler has yet to say whether it did.
        if is_last and self._optimizers == 1 and not hasattr(optimizer, "found_inf"):
            self.close_step()

    @_watching
    def loss_scaled(self, loss: object, scaled: object) -> None:
        self._scaled = loss, scaled

    @_watching
    def update_skipped(self) -> None:
        self._ledger.step.skipped = bool(self._ledger.step.losses)

    def _enter_model(self, module: nn.Module, inputs: object) -> None:
        self.close_step()
        self._evaluates = not torch.is_grad_enabled()
        if self.replicas:
            self.replicas.release_all()
        known = self._inventory.parameters
        if self._models.is_new(module):
            self._add_model(outermost(module))
        elif self._ledger.step.inputs is None and self._models.has_grown():
            self._start(known)
        if module in self._inventory.paths:
            self._ledger.step.add_inputs(inputs)
            self._probes.before_forward()

    def _add_model(self, root: nn.Module) -> None:
        known = self._inventory.parameters
        if self.replicas:
            for unit in self.replicas.units.values():
                unit.restore_ties()
                unit.move_to_storage_device()
        self._models.add(root)
        self._start(known)

    def _start(self, known: Collection[str]) -> None:
        inventory = self._inventory
        layout = inventory.layout()
        weights = {name: parameter.weight() for name, parameter in inventory.parameters.items()}
        if any(weight.is_meta for weight in weights.values()):
            # It cannot run like this. Left alone, it says so in torch's own words.
            self.rank.emit(Start(layout, {}, {}, 0))
            self._models.forget()
            return
        self._unit_names = {
            live.core: unit.name for live, unit in zip(inventory.units, layout.units, strict=True)
        }
        if self.replicas:
            self.replicas.track(inventory)
            handles = (parameter.handle for parameter in inventory.parameters.values())
            if inventory.units or any(isinstance(handle, DTensor) for handle in handles):
                self.cannot_mirror(
                    "the model is sharded by more than FSDP, as in tensor parallelism"
                )
                self.rank.end(Ending("finished"))
        new = [name for name in weights if name not in known]
        random_state = random_digest()
        self._probes.look_at(inventory)
        self._probes.start(layout)
        self._role.start(self._moment(new))
        samples, buffers = self._ledger.open(inventory, new), self._ledger.buffers(inventory)
        self.rank.emit(Start(layout, samples, buffers, random_state))
        dtypes = [unit.settings.param_dtype for unit in layout.units]
        self._policy_dtypes = [getattr(torch, name) for name in dtypes if name]

    @property
    def _compute_dtype(self) -> torch.dtype:
        return tolerance.coarsest(self._precision.autocast, *self._policy_dtypes)

    @functools.cached_property
    def _device_type(self) -> str:
        return device().type

    def _moment(self, names: Collection[str], norms: dict[str, float] | None = None) -> Moment:
        return Moment(self._inventory, self._steps + 1, self._precision, names, norms or {})

    def _synced_names(self) -> list[str]:
        owners = self._inventory.owners
        return [n for n in self._inventory.parameters if n not in owners or owners[n].syncs]

    def _trainable(self, names: Collection[str] | None) -> list[str]:
        parameters = self._inventory.parameters
        chosen = parameters if names is None else names
        return [name for name in chosen if parameters[name].handle.requires_grad]

    def _note_reached(self) -> None:
        if self.replicas:
            reached = Reached(frozenset(self.replicas.reached), frozenset(self.replicas.uneven))
            if reached != self._reached:
                self._reached = reached
                self.rank.emit(reached)

    def _note_collective(self, call: Call) -> None:
        if self._backward_depth and call.operation in ("all_reduce", "reduce_scatter"):
            self._precision.reduce = tolerance.coarsest(self._precision.reduce, call.dtype)
        unit = self._unit_names.get(calling_unit()) if self._unit_names else None
        if unit and (self._backward_depth or not self._evaluates):
            self._sent.append((call.operation, call.nbytes))
        fields = {**vars(call), "dtype": dtype_name(call.dtype)}
        self.rank.emit(Collective(**fields, unit=unit, location=current_user_line()))
