"""Watches one rank of any training loop from outside.

[Note: The life of a step]
A step is one or more backward passes followed by one or more optimizer updates. `hooks.py` turns
torch's calls into the events below. The recorder keeps the step's numbers in its `Ledger`, tells
the probes, and gives the oracles a `ComparisonPoint` four times:

    event             what happens                                           point
    enter_module      a new model is inventoried, and `Start` is sent        "start"
    before_backward   the loss is added to the step
    after_backward    the gradients are reduced                              "backward"
    before_update     the program has clipped or unscaled them               "step"
    after_update      the step counts as complete
    close_step        `Step` is sent, and the stop policy is asked           "update"

A step closes only when the next forward or backward begins, so that whatever the loop does to the
weights after the optimizer still counts as that step's.
"""

import contextlib
import enum
import functools
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.events import Collective, Ending
from shardcheck.data.facts import Note, StepCollectives, Unmirrored
from shardcheck.data.trace import Point, Start
from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.parallel import batch_numbers
from shardcheck.parallel.parameters import dtype_name
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.autograd import in_backward
from shardcheck.record.collectives import Call, calling_unit, watch_collectives
from shardcheck.record.hooks import listen
from shardcheck.record.inventory import Inventory
from shardcheck.record.ledger import Ledger, gradient_norms
from shardcheck.record.models import Models, outermost
from shardcheck.record.oracle import ComparisonPoint, Oracle, Precision, coarsest
from shardcheck.record.probes.probe import Probe
from shardcheck.record.randomness import random_digest
from shardcheck.record.stopping import StopPolicy

Arguments = ParamSpec("Arguments")

# The first step also pays for set-up.
_STEADY_STEP = 2


class State(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    EVALUATION = enum.auto()
    """A forward without gradients."""
    EVALUATED = enum.auto()
    """Idle after such a forward. Collectives still do not count as the step's."""
    BACKWARD = enum.auto()
    GRAD = enum.auto()
    """A backward that fills no `.grad` of a known model, as that of `torch.autograd.grad`."""

    @property
    def is_idle(self) -> bool:
        return self in (State.IDLE, State.EVALUATED)

    @property
    def is_backward(self) -> bool:
        return self in (State.BACKWARD, State.GRAD)


def _watching(
    method: Callable[Concatenate["Recorder", Arguments], None],
) -> Callable[Concatenate["Recorder", Arguments], None]:
    """Ignore data loaders, and never let the program see, or be blamed for, an error of ours."""

    @functools.wraps(method)
    def watch(self: "Recorder", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        # Backward runs in threads of its own on a GPU.
        is_main = threading.current_thread() is threading.main_thread()
        is_training = is_main or (self._state.is_backward and in_backward())
        if is_training and self.rank.is_this_process:
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                bug = Ending("bug", repr(error), traceback.format_exc())
                self.rank.end(self.rank.fault_of_the_machine(error) or bug)

    return watch


class Recorder:
    def __init__(
        self, rank: Rank, oracles: Sequence[Oracle], probes: Sequence[type[Probe]]
    ) -> None:
        self.rank = rank
        self.stop_policy = StopPolicy()
        self._oracles = oracles
        self._probes = [kind(rank.emit) for kind in probes]
        self._models = Models()
        self._ledger = Ledger()
        self._precision = Precision()
        # One entry for each call that is in progress. A nested call keeps its caller's state,
        # unless it is a backward.
        self._states = [State.IDLE]
        self._unit_names: dict[object, str] = {}
        self._collectives: list[tuple[str, int]] = []
        self._scaled: tuple[object, object] = (None, None)
        self._steps = self._skipped = self._optimizers = 0
        listen(self)
        watch_collectives(self._note_collective)

    @property
    def _state(self) -> State:
        return self._states[-1]

    @property
    def _inventory(self) -> Inventory:
        return self._models.inventory

    # What a program may tell us.

    def name_after(self, model: nn.Module) -> None:
        """Name parameters as this model does, whatever comes to wrap it."""
        self._models.anchor = model

    def note(self, text: str) -> None:
        self.rank.emit(Note(text))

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
        for oracle in self._oracles:
            oracle.after_step()
        moved = self._ledger.movement(self._inventory)
        for probe in self._probes:
            probe.after_step()
        self._compare("update", moved, moved)
        noise = max((oracle.loss_noise(self._precision) for oracle in self._oracles), default=0.0)
        step = self._ledger.close(self._inventory, moved, noise)
        if not all(oracle.needs_weights for oracle in self._oracles):
            step = replace(step, moved={}, weights={})
        self.rank.emit(step)
        self._steps += 1
        if self._steps <= _STEADY_STEP:
            self.rank.emit(StepCollectives(tuple(self._collectives)))
        self._collectives.clear()
        if self.stop_policy.is_due(self._steps - self._skipped, self._skipped):
            self.rank.end(Ending("finished"))

    def finish(self) -> None:
        if not self._steps and self._ledger.step.losses:
            # The program updates the weights by hand, or not at all. The weights will tell which.
            self._ledger.step.updates += 1
        self.close_step()

    def crashed(self, error: BaseException) -> None:
        # The model may be in any state now; the crash itself matters more than its evidence.
        with contextlib.suppress(Exception):
            for probe in self._probes:
                probe.crashed(error)
            self.close_step()

    # What torch tells us.

    @_watching
    def enter_module(self, module: nn.Module, inputs: object) -> None:
        state = self._state
        if state.is_idle:
            self._enter_model(module, inputs)
            state = State.FORWARD if torch.is_grad_enabled() else State.EVALUATION
        self._states.append(state)
        if torch.is_autocast_enabled(self._device_type):
            self._precision.autocast = torch.get_autocast_dtype(self._device_type)
        for probe in self._probes:
            probe.enter(module, inputs)

    @_watching
    def leave_module(self, module: nn.Module, output: object) -> None:
        left = self._states.pop()
        for probe in self._probes:
            probe.leave(module, output)
        if not self._state.is_idle:
            return
        self._states[-1] = State.EVALUATED if left is State.EVALUATION else State.IDLE
        for probe in self._probes:
            probe.after_forward()
        if not torch.is_grad_enabled():
            for oracle in self._oracles:
                oracle.after_evaluation()

    @_watching
    def before_backward(self, losses: Sequence[Tensor], accumulates: bool) -> None:
        if self._state.is_backward:
            self._states.append(self._state)
            return
        self._states.append(
            State.BACKWARD if accumulates and self._inventory.parameters else State.GRAD
        )
        if self._state is State.GRAD:
            return
        self.close_step()
        loss, scaled = self._scaled
        is_scaled = isinstance(loss, Tensor) and losses[0] is scaled
        self._ledger.step.add_loss([loss] if is_scaled else losses)  # type: ignore[list-item]
        for probe in self._probes:
            probe.before_backward()
        for oracle in self._oracles:
            oracle.before_backward()

    @_watching
    def after_backward(self, completed: bool) -> None:
        left = self._states.pop()
        if self._state.is_backward or left is State.GRAD or not completed:
            return
        inventory = self._inventory
        for unit in inventory.units:
            unit.wait_for_gradients()
        for probe in self._probes:
            probe.after_backward()
        unsynced = {name for name, unit in inventory.owners.items() if not unit.syncs}
        for oracle in self._oracles:
            unsynced.update(oracle.after_backward())
        norms = self._ledger.step.reduced = gradient_norms(inventory.parameters)
        self._compare(
            "backward", [name for name in self._trainable() if name not in unsynced], norms
        )

    @contextlib.contextmanager
    def applying_fsdp(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        self.close_step()
        for oracle in self._oracles:
            oracle.before_fsdp()
        self._models.forget()
        for probe in self._probes:
            probe.before_fsdp(modules)
        yield
        for probe in self._probes:
            probe.after_fsdp(modules)

    @contextlib.contextmanager
    def emptying(self, module: nn.Module) -> Iterator[None]:
        for probe in self._probes:
            probe.before_to_empty(module)
        yield
        for probe in self._probes:
            probe.after_to_empty(module)

    @_watching
    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._optimizers += 1
        for probe in self._probes:
            probe.optimizer_built(optimizer)
        self.loading_data()

    @_watching
    def loading_data(self) -> None:
        if not self._inventory.parameters:
            for oracle in self._oracles:
                oracle.before_random_draw()

    @_watching
    def summed(self, part: Tensor, total: Tensor) -> None:
        if self._ledger.step.losses and not self._ledger.step.is_complete:
            for oracle in self._oracles:
                oracle.summed(part, total)

    @_watching
    def before_update(self, optimizer: Optimizer) -> None:
        if self._state.is_backward:
            self.rank.emit(Unmirrored("the optimizer steps inside backward"))
        # Loading a checkpoint can step an optimizer before there has been any backward.
        elif self._ledger.step.losses:
            for oracle in self._oracles:
                oracle.before_update(optimizer)
            for probe in self._probes:
                probe.before_update(optimizer)
            norms = gradient_norms(self._inventory.parameters)
            self._ledger.step.applied.update(norms)
            self._compare("step", self._trainable(), norms)

    @_watching
    def after_update(self, optimizer: Optimizer) -> None:
        if self._state.is_backward or not self._ledger.step.losses:
            return
        self._ledger.step.updates += 1
        is_last = self.stop_policy.is_due(self._steps - self._skipped + 1, self._skipped)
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
        for oracle in self._oracles:
            oracle.before_forward()
        known = self._inventory.parameters
        if self._models.is_new(module):
            self._add_model(outermost(module))
        elif self._ledger.step.inputs is None and self._models.has_grown():
            self._start(known)
        if module in self._inventory.paths:
            self._ledger.step.add_inputs(inputs)
            for probe in self._probes:
                probe.before_forward()

    def _add_model(self, root: nn.Module) -> None:
        known = self._inventory.parameters
        for oracle in self._oracles:
            oracle.before_new_model()
        self._models.add(root)
        self._start(known)

    def _start(self, known: Collection[str]) -> None:
        inventory = self._inventory
        layout = inventory.layout()
        if any(parameter.weight().is_meta for parameter in inventory.parameters.values()):
            # A model on the meta device cannot run, and torch will say so in its own words.
            self.rank.emit(Start(layout, {}, {}, 0))
            self._models.forget()
            return
        self._unit_names = {
            live.core: unit.name for live, unit in zip(inventory.units, layout.units, strict=True)
        }
        for oracle in self._oracles:
            oracle.track(inventory)
        new = [name for name in inventory.parameters if name not in known]
        random_state = random_digest()
        for probe in self._probes:
            probe.inventory = inventory
            probe.start(layout)
        self._compare("start", new, {})
        samples, buffers = self._ledger.open(inventory, new), self._ledger.buffers(inventory)
        batch = batch_numbers(self.rank.world_size)[self.rank.index]
        self.rank.emit(Start(layout, samples, buffers, random_state, batch))
        dtypes = [getattr(torch, unit.settings.param_dtype or "float64") for unit in layout.units]
        self._precision.policy = coarsest(torch.float64, *dtypes)

    @functools.cached_property
    def _device_type(self) -> str:
        return device().type

    def _compare(self, kind: Point, names: Collection[str], norms: Mapping[str, float]) -> None:
        point = ComparisonPoint(
            kind, self._steps + 1, self._inventory, self._precision, names, norms
        )
        for oracle in self._oracles:
            oracle.compare(point)

    def _trainable(self) -> list[str]:
        parameters = self._inventory.parameters
        return [name for name in parameters if parameters[name].handle.requires_grad]

    def _note_collective(self, call: Call) -> None:
        if self._state.is_backward and call.operation in ("all_reduce", "reduce_scatter"):
            self._precision.reduce = coarsest(self._precision.reduce, call.dtype)
        unit = self._unit_names.get(calling_unit()) if self._unit_names else None
        if unit and self._state not in (State.EVALUATION, State.EVALUATED):
            self._collectives.append((call.operation, call.nbytes))
        fields = {**vars(call), "dtype": dtype_name(call.dtype)}
        self.rank.emit(Collective(**fields, unit=unit, location=current_user_line()))
