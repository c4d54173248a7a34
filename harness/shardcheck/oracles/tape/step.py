"""One step while it is being taped: its parameters, its losses, and what the optimizers get."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardcheck.oracles.tape import holdings
from shardcheck.oracles.tape.edits import GradientEdits
from shardcheck.oracles.tape.graph import Edits, Held, Leaf, Loss, OptimizerCall, View
from shardcheck.oracles.tape.mode import TapeMode
from shardcheck.parallel.parameters import LocalParameter
from shardcheck.record.autograd import in_backward
from shardcheck.record.inventory import Inventory
from shardcheck.record.operators import inner_tensors


class OpenStep:
    """All methods but the first must run under `Recording.bookkeeping`."""

    def __init__(self, mode: TapeMode, carried: dict[str, Held]) -> None:
        """`carried` are parameters that the step before has taped, and has not updated."""
        self.mode, self.recording = mode, mode.recording
        self.held = {
            name: replace(held, reduced=None, leftover=None, obstacle=None)
            for name, held in carried.items()
        }
        self.losses: list[Loss] = []
        self.optimizers: list[OptimizerCall] = []
        self._inventory = Inventory({})
        self._unnamed: dict[Tensor, Leaf] = {}
        self._has_run_backward = False

    def add_parameters(self, inventory: Inventory, optimized: Collection[Tensor]) -> None:
        """A program may freeze its adapters for one pass, so `optimized` ones count as trained."""
        self._inventory = inventory
        if new := [name for name in inventory.parameters if name not in self.held]:
            self.held |= holdings.describe_parameters(inventory, new)
        for name, parameter in inventory.parameters.items():
            handle, held = parameter.handle, self.held[name]
            if held.leaf is None and (handle.requires_grad or handle in optimized):
                held.leaf = self._unnamed.pop(handle, None) or self._leaf(parameter)

    def add_unnamed(self, parameters: Sequence[LocalParameter]) -> None:
        """A pipeline has FSDP gather a stage before the recorder has seen that model."""
        for parameter in parameters:
            if parameter.handle.requires_grad and not self.recording.sources(_weight(parameter)):
                self._unnamed[parameter.handle] = self._leaf(parameter)

    def _leaf(self, parameter: LocalParameter) -> Leaf:
        return self.recording.leaf(_weight(parameter))

    def before_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        self._note_earlier_gradients()
        for root, seed in zip(roots, seeds, strict=True):
            # Any root but a scalar carries a gradient on, as in an early stage of a pipeline.
            if isinstance(root, Tensor) and root.numel() == 1 and seed is not None:
                self._add_loss(inner_tensors(root)[0], inner_tensors(seed)[0])

    def _add_loss(self, loss: Tensor, seed: Tensor) -> None:
        value = self.recording.read(loss)
        if not isinstance(value, View):
            self.recording.note_caveat("a loss was made out of the tape's sight")
        elif not self.recording.sources(seed):  # Otherwise the seed has come from a later stage.
            self.losses.append(Loss(value, loss.item(), seed.item()))

    def _note_earlier_gradients(self) -> None:
        for held, parameter in self._trained():
            gradient = _gradient(parameter)
            if not self._has_run_backward:
                if gradient is not None and gradient.any():
                    held.leftover = gradient.clone()
            elif held.reduced is not None:
                edits = self._edits_of(gradient) or Edits()
                if gradient is None or edits.is_rewritten or edits.clip != 1:
                    held.obstacle = "its gradient is cleared or changed between two backward passes"
        self._has_run_backward = True

    def after_backward(self, returned: Sequence[Tensor] = ()) -> None:
        """`returned` are the results of `autograd.grad`, which a zero-bubble pipeline assigns."""
        for unit in self._inventory.units:
            unit.wait_for_gradients()
        gradients = [inner_tensors(each)[0] for each in returned]
        for held, parameter in self._trained():
            if not held.is_stepped and (gradient := _gradient(parameter)) is not None:
                held.reduced = gradient.clone()
                gradients.append(gradient)
        self.mode.edits = GradientEdits(gradients)

    def before_update(self, names: Collection[str], call: OptimizerCall | None) -> None:
        """`call` is given if the update is to be replayed too."""
        for name in names:
            held, parameter = self.held.get(name), self._inventory.parameters[name]
            if held and not parameter.handle.requires_grad and _gradient(parameter) is None:
                held.leaf = None  # It is frozen, although FSDP1's view of it requires a gradient.
            elif held and held.leaf and not held.is_stepped:
                self._note_received(held, parameter)
                held.weight = _weight(parameter).clone() if call else None
        self.optimizers += [call] if call else []

    def _note_received(self, held: Held, parameter: LocalParameter) -> None:
        gradient, reduced = _gradient(parameter), held.reduced
        held.is_stepped, held.reduced = True, None
        held.parts = holdings.gradient_parts(parameter)
        if gradient is None:
            held.is_rewritten, held.received = reduced is not None, reduced
            held.edits = Edits(is_rewritten=held.is_rewritten)
            return
        is_unchanged = reduced is not None and gradient.equal(reduced)
        is_foreign = not (is_unchanged or in_backward())  # There it comes straight from autograd.
        held.edits = self._edits_of(gradient) or Edits(is_foreign=is_foreign)
        held.received = reduced if is_unchanged or held.edits.is_rewritten else gradient.clone()
        held.is_rewritten = held.edits.is_rewritten
        if held.is_rewritten and self.mode.edits and (kept := self.mode.edits.original(gradient)):
            held.received, held.edits = kept
        if held.leftover is not None:
            self.recording.note_caveat("gradients are left over from before the step")
        if held.edits.is_foreign:
            self.recording.note_caveat("gradients are replaced before the optimizer's step")

    def after_update(self, names: Collection[str], is_plain: bool) -> None:
        if self.optimizers:
            self.optimizers[-1].is_plain = is_plain
        for name in names:
            if (held := self.held.get(name)) and held.weight is not None and held.updated is None:
                held.updated = _weight(self._inventory.parameters[name]).clone()

    def _edits_of(self, gradient: Tensor | None) -> Edits | None:
        return self.mode.edits.of(gradient) if self.mode.edits and gradient is not None else None

    def _trained(self) -> list[tuple[Held, LocalParameter]]:
        pairs = ((self.held.get(name), each) for name, each in self._inventory.parameters.items())
        return [(held, parameter) for held, parameter in pairs if held and held.leaf]


def _weight(parameter: LocalParameter) -> Tensor:
    return inner_tensors(parameter.weight())[0]


def _gradient(parameter: LocalParameter) -> Tensor | None:
    """The very memory that the program edits, whatever a DTensor's placements are."""
    handle = parameter.handle
    gradient = handle.grad if isinstance(handle, DTensor) else parameter.gradient()
    return None if gradient is None else inner_tensors(gradient)[0].detach().to_dense()
