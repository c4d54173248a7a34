"""Watches one rank of any training loop from outside.

[Note: The life of a step]
A step is one or more backward passes followed by one or more optimizer updates. `hooks.py` turns
torch's calls into the events below. The recorder collects the step's numbers in a `StepRecord`,
passes each event on to the probes, and gives the oracles four kinds of `ComparisonPoint`:

    event             what happens                                             point
    enter_module      if there are new parameters, `Start` is emitted          "start"
    before_backward   the loss is added to the step
    after_backward    the gradients have been reduced, unless under no_sync    "backward"
    before_update     the program has clipped or unscaled the gradients        "step"
    after_update      the step counts as complete, as after `update_skipped`
    close_step        `Step` is emitted, and the stop policy is asked          "update"

In a program that builds no optimizer, a step counts as complete once the weights have changed.
A complete step stays open until the next forward, backward or call to FSDP, or until the program
ends, so that whatever the loop does to the weights after the optimizer counts as part of that step.
There are two exceptions. A scenario's loop calls `close_step` itself. And the last step before the
stop policy ends the rank closes in `after_update`, if no other update can belong to that step.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.optim import Optimizer

from shardcheck.data.events import Collective, Ending, Transfer
from shardcheck.data.facts import Note, StepCollectives
from shardcheck.data.progress import LastLineRun, NextModel, OwnWork
from shardcheck.data.trace import Point, Start
from shardcheck.launch.device import device
from shardcheck.launch.groups import first_proposal
from shardcheck.launch.rank import Rank
from shardcheck.parallel import current_topology
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.record.autograd import in_backward
from shardcheck.record.collectives import calling_unit, watch_collectives
from shardcheck.record.hooks import listen
from shardcheck.record.inventory import Inventory
from shardcheck.record.models import Models, outermost
from shardcheck.record.oracle import ComparisonPoint, Oracle, Precision, coarsest
from shardcheck.record.probes.probe import Probe
from shardcheck.record.state import State
from shardcheck.record.step import Snapshot, StepRecord, gradient_norms
from shardcheck.record.stopping import StopPolicy
from shardcheck.record.transfers import TransferWatcher
from shardcheck.record.trees import tensors_in

Handler = TypeVar("Handler", bound=Callable[..., None])
AnyProbe = TypeVar("AnyProbe", bound=Probe)

# Collectives are reported up to this step, since the first step has extra ones for lazy set-up.
_STEADY_STEP = 2


def _guarded(method: Handler) -> Handler:
    """Keeps an event handler from running in a data loader's threads or worker processes."""

    @functools.wraps(method)
    def guard(self: "Recorder", /, *args: Any, **kwargs: Any) -> None:
        # On a GPU, the autograd engine runs backward in threads of its own.
        is_loop = threading.current_thread() is self.rank.thread
        is_training = is_loop or (self._state.is_backward and in_backward())
        if is_training and self.rank.is_this_process:
            with self.rank.own_code():
                method(self, *args, **kwargs)

    return cast(Handler, guard)


class Recorder:
    """Patches torch when constructed, and then follows [Note: The life of a step]."""

    def __init__(
        self, rank: Rank, oracles: Sequence[Oracle], probes: Sequence[type[Probe]]
    ) -> None:
        self.rank = rank
        self.stop_policy = StopPolicy()
        self.ignores_plain_evaluation = False
        """Whether a model without FSDP is left out while it runs without gradients."""
        self._oracles = oracles
        self._probes = [kind(rank.emit, rank.own_code) for kind in probes]
        self._models = Models()
        self._step = StepRecord()
        self._snapshot = Snapshot()
        self._device_type = device().type
        self._precision = Precision()
        # A stack, with an entry for each module call or backward that is in progress. A nested
        # call keeps its caller's state, except that a backward inside a forward starts its own.
        self._states = [State.IDLE]
        # The name of each FSDP unit, by the unit's `core`.
        self._unit_names: dict[object, str] = {}
        # The operation and the bytes of each collective that FSDP has issued in this step.
        self._collectives: list[tuple[str, int]] = []
        # The argument and the result of the latest `GradScaler.scale`.
        self._last_scaling: tuple[object, object] = (None, None)
        self._closed_steps = self._skipped_steps = self._optimizers_built = 0
        self._hand_update_checks = 0
        # Whether the loop's backward and optimizer now belong to a model that is ignored.
        self._trains_aside = False
        listen(self)
        watch_collectives(self._note_collective)
        TransferWatcher(self._note_transfer, self._is_past_the_end, self.close_step)

    @property
    def _state(self) -> State:
        return self._states[-1]

    @property
    def _inventory(self) -> Inventory:
        return self._models.inventory

    # Called by the code in `programs/`.

    def name_after(self, model: nn.Module) -> None:
        """Makes FQNs start from this model, whatever wraps the model later."""
        self._models.anchor = model

    def add_probe(self, kind: type[AnyProbe]) -> AnyProbe:
        self._probes.append(probe := kind(self.rank.emit, self.rank.own_code))
        return probe

    def probe(self, kind: type[AnyProbe]) -> AnyProbe | None:
        return next((probe for probe in self._probes if isinstance(probe, kind)), None)

    def note(self, text: str) -> None:
        self.rank.emit(Note(text))

    def agree(self, question: str, proposal: int) -> int:
        """One answer for all ranks of both runs, which must all ask at this point."""
        answer = first_proposal(question, proposal)
        for oracle in self._oracles:
            answer = oracle.agree(question, answer)
        return answer

    @_guarded
    def watch_model(self, model: nn.Module) -> None:
        """Takes the model's current weights as the initial ones, without waiting for a forward."""
        self._models.forget()
        self._add_model(model)

    @_guarded
    def close_step(self) -> None:
        """Compares the updated weights and emits the `Step`, if the step is complete."""
        if not (self._step.is_complete or self._was_updated_by_hand()):
            return
        self._skipped_steps += self._step.skipped
        for oracle in self._oracles:
            oracle.after_step()
        noise = max((oracle.loss_noise(self._precision) for oracle in self._oracles), default=0.0)
        # The next batch may have been drawn, which switches modes on that would slow all this down.
        with torch._C.DisableTorchFunction():
            moved = self._snapshot.distances(self._inventory)
            for probe in self._probes:
                probe.after_step()
            self._compare("update", moved, moved)
            step = self._step.to_step(self._snapshot.changed_buffers(self._inventory), noise)
            self._snapshot.copy_weights(self._inventory, moved)
        self._step = StepRecord()
        if all(oracle.needs_weights for oracle in self._oracles):
            step = replace(step, moved=moved, weights=self._snapshot.samples(moved))
        self._closed_steps += 1
        for probe in self._probes:
            probe.step = self._closed_steps + 1
        if self._closed_steps <= _STEADY_STEP:
            self.rank.emit(StepCollectives(tuple(self._collectives)))
        self._collectives.clear()
        self.rank.emit(OwnWork(self.rank.own_seconds))
        self.rank.own_seconds = 0.0
        self.rank.emit(step)
        taken = self._closed_steps - self._skipped_steps
        self.stop_policy.after_update(taken, self._skipped_steps)
        if self.stop_policy.is_due(taken, self._skipped_steps):
            self.rank.end(Ending("finished"))

    def finish(self) -> None:
        self.rank.thread = threading.current_thread()  # A thread that held the loop has ended.
        self.rank.emit(LastLineRun(self._closed_steps))
        if not self._closed_steps and self._step.losses:
            # No step was seen. Counting one shows whether the weights change without FSDP.
            self._step.updates += 1
        self.close_step()

    def crashed(self, error: BaseException) -> None:
        # The model may be in any state now; the crash itself matters more than its evidence.
        with contextlib.suppress(Exception):
            for probe in self._probes:
                probe.crashed(error)
            self.close_step()

    # Called by the patches in `hooks.py`.

    def follow_thread(self, module: nn.Module | None = None) -> None:
        """This thread has the loop, if it builds an optimizer or trains a sharded `module`."""
        if threading.current_thread() is self.rank.thread or not self._state.is_idle:
            return
        if module is None or (torch.is_grad_enabled() and _is_sharded_and_trains(module)):
            self.rank.thread = threading.current_thread()

    @_guarded
    def enter_module(self, module: nn.Module, inputs: object) -> None:
        state = self._state
        if state is State.TRACING or (state.is_idle and self._ignores(module, inputs)):
            self._states.append(State.TRACING)
            return
        if state.is_idle:
            self._enter_model(module, inputs)
            state = State.FORWARD if torch.is_grad_enabled() else State.EVALUATION
        self._states.append(state)
        if torch.is_autocast_enabled(self._device_type):
            self._precision.autocast = torch.get_autocast_dtype(self._device_type)
        for probe in self._probes:
            probe.enter(module, inputs)

    @_guarded
    def leave_module(self, module: nn.Module, output: object) -> None:
        left = self._states.pop()
        if left is State.TRACING:
            return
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

    @_guarded
    def before_prefetch(self) -> None:
        if self._state.is_idle and not self._is_past_the_end():
            self.close_step()
            for oracle in self._oracles:
                oracle.before_prefetch()

    @_guarded
    def before_backward(self, losses: Sequence[Tensor], accumulates: bool) -> None:
        """`accumulates` is false for `torch.autograd.grad`, which leaves `.grad` alone."""
        if self._state.is_backward:
            self._states.append(self._state)
            return
        is_tracing = self._state is State.TRACING or _are_meta(losses)
        if is_tracing or self._trains_aside or not (accumulates and self._inventory.parameters):
            self._states.append(State.GRAD)
            return
        self._states.append(State.BACKWARD)
        self.close_step()
        if any(map(self.stop_policy.is_next_model, self._step.called)):
            self._start_next_model()
        self.stop_policy.before_backward(self._step.called)
        unscaled, scaled = self._last_scaling
        if isinstance(unscaled, Tensor) and losses[0] is scaled:
            losses = [unscaled]
        self._step.add_loss(losses)
        for probe in self._probes:
            probe.before_backward()
        for oracle in self._oracles:
            oracle.before_backward()

    @_guarded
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
        norms = gradient_norms(inventory.parameters)
        # An optimizer that has stepped inside this backward has cleared its gradients already.
        self._step.reduced = self._step.applied | norms
        synced = [name for name in self._trainable() if name not in unsynced]
        self._compare("backward", synced, norms)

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
    def tracing(self) -> Iterator[None]:
        self._states.append(State.TRACING)
        try:
            yield
        finally:
            self._states.pop()

    @contextlib.contextmanager
    def emptying(self, module: nn.Module) -> Iterator[None]:
        """Surrounds `to_empty` or a move to the meta device, which both discard the weights."""
        for probe in self._probes:
            probe.before_to_empty(module)
        yield
        for probe in self._probes:
            probe.after_to_empty(module)

    @_guarded
    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._optimizers_built += 1
        for oracle in self._oracles:
            oracle.optimizer_built(optimizer)
        for probe in self._probes:
            probe.optimizer_built(optimizer)
        self.loading_data()

    @_guarded
    def loading_data(self) -> None:
        """The program may be about to draw random numbers, for example to shuffle its data."""
        if not self._inventory.parameters:
            for oracle in self._oracles:
                oracle.before_random_draw()

    @_guarded
    def before_update(self, optimizer: Optimizer) -> None:
        if self._trains_aside:
            self.note("A model without FSDP trains after the compared steps. It was not checked.")
        # Loading a checkpoint can step an optimizer before there has been any backward.
        if self._trains_aside or not self._step.losses:
            return
        for oracle in self._oracles:
            oracle.before_update(optimizer)
        for probe in self._probes:
            probe.before_update(optimizer)
        if self._state.is_backward:
            # Each parameter may have an optimizer of its own, and the other gradients are not due.
            self._step.applied.update(gradient_norms(self._inventory.held_by(optimizer)))
            return
        norms = gradient_norms(self._inventory.parameters)
        self._step.applied.update(norms)
        self._compare("step", self._trainable(), norms)

    @_guarded
    def after_update(self, optimizer: Optimizer) -> None:
        if self._trains_aside or not self._step.losses:
            return
        for oracle in self._oracles:
            oracle.after_update(optimizer)
        self._step.updates += 1
        if self._state.is_backward:
            return
        for probe in self._probes:
            probe.after_update(optimizer)
        # A fused optimizer, which has `found_inf`, skips an overflowed update by itself, and only
        # `GradScaler.step` reveals later whether it did.
        if hasattr(optimizer, "found_inf"):
            return
        taken = self._closed_steps - self._skipped_steps + 1
        self.stop_policy.after_update(taken, self._skipped_steps)
        # A second optimizer may still step.
        if self.stop_policy.is_due(taken, self._skipped_steps) and self._optimizers_built == 1:
            self.close_step()

    @_guarded
    def loss_scaled(self, loss: object, scaled: object) -> None:
        self._last_scaling = loss, scaled

    @_guarded
    def update_skipped(self) -> None:
        self._step.skipped = bool(self._step.losses)

    def _ignores(self, module: nn.Module, inputs: object) -> bool:
        """Whether a module call that is inside no other is no part of the training."""
        if _are_meta(inputs):
            return True
        # While the script winds down, a single rank may load the saved model and call it, or fit a
        # probe to its features. Our comparisons would then wait for the other ranks.
        is_aside = self.ignores_plain_evaluation and not torch.is_grad_enabled()
        is_aside |= self.stop_policy.is_winding_down
        is_aside = is_aside and module not in self._inventory.paths
        is_aside = is_aside and (bool(self._inventory.units) or self.ignores_plain_evaluation)
        is_aside = is_aside and not any(map(is_fsdp_module, module.modules()))
        if torch.is_grad_enabled() and not self._step.is_under_way:
            # A module without parameters, such as a loss, belongs to whichever model came before.
            self._trains_aside = is_aside and (self._trains_aside or self._models.is_new(module))
        return is_aside

    def _was_updated_by_hand(self) -> bool:
        if self._optimizers_built or not self._step.losses:
            return False
        self._hand_update_checks += 1
        has_moved = any(self._snapshot.distances(self._inventory).values())
        self._step.updates += self.agree(f"update {self._hand_update_checks}", int(has_moved))
        return self._step.is_complete

    def _start_next_model(self) -> None:
        self.stop_policy.start_next_model()
        self._closed_steps = self._skipped_steps = 0
        self.rank.emit(NextModel())
        for probe in self._probes:
            probe.start_next_model()
            probe.start()
        self._emit_start(self._inventory.parameters)

    def _enter_model(self, module: nn.Module, inputs: object) -> None:
        """Handles a module call that is inside no other module call and no backward."""
        self.close_step()
        if torch.is_grad_enabled() and module not in self._step.called:
            self._step.called.append(module)
            if self.stop_policy.is_next_model(module):
                for oracle in self._oracles:
                    oracle.before_next_model()
        for oracle in self._oracles:
            oracle.before_forward()
        known = self._inventory.parameters
        if self._models.is_new(module):
            self._add_model(outermost(module))
        elif self._step.inputs is None and self._models.has_grown():
            self._start(known)
        if module in self._inventory.paths:
            if torch.is_grad_enabled():  # A resumed run has not made the evaluation before it.
                self._step.add_inputs(inputs)
            for probe in self._probes:
                probe.before_forward()

    def _add_model(self, root: nn.Module) -> None:
        known = self._inventory.parameters
        for oracle in self._oracles:
            oracle.before_new_model()
        self._models.add(root)
        self._start(known)

    def _start(self, known: Collection[str]) -> None:
        """Emits `Start` for a changed inventory. The `known` FQNs have been compared before."""
        inventory = self._inventory
        layout = inventory.layout()
        if any(parameter.weight().is_meta for parameter in inventory.parameters.values()):
            # A model on the meta device cannot run, and torch will say so in its own words.
            self.rank.emit(Start(layout, {}, {}))
            self._models.forget()
            return
        self._unit_names = {
            live.core: unit.name for live, unit in zip(inventory.units, layout.units, strict=True)
        }
        for oracle in self._oracles:
            oracle.track(inventory)
        new = [name for name in inventory.parameters if name not in known]
        for probe in self._probes:
            probe.inventory = inventory
            probe.start()
        self._compare("start", new, {})
        self._emit_start(new)
        dtypes = [getattr(torch, unit.settings.param_dtype or "float64") for unit in layout.units]
        self._precision.policy = coarsest(torch.float64, *dtypes)

    def _emit_start(self, names: Collection[str]) -> None:
        samples, buffers = self._snapshot.start(self._inventory, names)
        batch = current_topology().batches[self.rank.index]
        self.rank.emit(Start(self._inventory.layout(), samples, buffers, batch))

    def _compare(self, kind: Point, names: Collection[str], norms: Mapping[str, float]) -> None:
        step = self._closed_steps + 1
        point = ComparisonPoint(kind, step, self._inventory, self._precision, names, norms)
        with torch._C.DisableTorchFunction():  # A probe's mode would see each of our own calls.
            for oracle in self._oracles:
                oracle.compare(point)

    def _is_past_the_end(self) -> bool:
        """Whether closing the current step would end the rank."""
        skipped = self._skipped_steps + self._step.skipped
        taken = self._closed_steps + 1 - skipped
        return self._step.is_complete and self.stop_policy.is_due(taken, skipped)

    def _trainable(self) -> list[str]:
        parameters = self._inventory.parameters
        return [name for name in parameters if parameters[name].handle.requires_grad]

    def _note_collective(self, call: Collective) -> None:
        if self._state.is_backward and call.operation in ("all_reduce", "reduce_scatter"):
            self._precision.reduce = coarsest(self._precision.reduce, getattr(torch, call.dtype))
        unit = self._unit_names.get(calling_unit()) if self._unit_names else None
        if unit and self._state not in (State.EVALUATION, State.EVALUATED):
            self._collectives.append((call.operation, call.nbytes))
        self.rank.emit(replace(call, unit=unit))
        for probe in self._probes:
            probe.before_collective(call)
        for oracle in self._oracles:
            oracle.before_call(call)

    def _note_transfer(self, event: object) -> None:
        self.rank.emit(event)
        if isinstance(event, Transfer):
            for oracle in self._oracles:
                oracle.before_call(event)


def _is_sharded_and_trains(module: nn.Module) -> bool:
    trains = any(each.requires_grad for each in module.parameters())
    return trains and any(map(is_fsdp_module, module.modules()))


def _are_meta(tree: object) -> bool:
    """Whether it has tensors, and none has values."""
    tensors = list(tensors_in(tree))
    return bool(tensors) and all(each.is_meta or isinstance(each, FakeTensor) for each in tensors)
