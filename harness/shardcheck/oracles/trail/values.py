"""Sketches the values of a step as they arise. See [Note: The trail]."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from shardcheck.data.events import Ending
from shardcheck.data.finding import Location
from shardcheck.data.layout import enclosing
from shardcheck.data.trail import (
    Boundary,
    OptimizerState,
    Shard,
    Sketch,
    StoredWeights,
    UnreducedGradients,
    Value,
    ValueKind,
)
from shardcheck.launch.rank import Rank
from shardcheck.oracles.trail.sketches import shard_sketch, sketch
from shardcheck.oracles.trail.uses import UseWatch
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.parameters import Slot, buffers_of, unwrapped
from shardcheck.patching.user_code import current_user_line, innermost_user_line
from shardcheck.record.arrays import as_array, comparable, digest
from shardcheck.record.probes.optimizers import hyperparameters
from shardcheck.record.probes.probe import Probe
from shardcheck.record.trees import tensors_in


@dataclass
class _Call:
    """A call of a module that is in progress."""

    path: str
    hook: RemovableHandle


class ValueProbe(Probe):
    """Records `steps` of one model, and then ends the rank. It also keeps `uses` up to date."""

    def watch(self, rank: Rank, uses: UseWatch, model: int, steps: range) -> None:
        self._rank, self._uses = rank, uses
        self._models_to_skip, self._steps = model, steps
        uses.is_on = self._is_on

    def set_up(self) -> None:
        self._calls: list[_Call] = []
        # By module path, the slots that its call may compute with: its own, and its unit's.
        self._slots: dict[str, dict[str, Slot]] = {}
        self._stored: dict[str, tuple[int, Shard]] = {}
        self._hooked: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._gradients: dict[str, Sketch] = {}

    @property
    def _is_on(self) -> bool:
        return not self._models_to_skip and self.step in self._steps

    def start_next_model(self) -> None:
        super().start_next_model()
        self._models_to_skip -= 1
        self._uses.is_on = self._is_on

    def after_fsdp(self, modules: Sequence[nn.Module]) -> None:
        self._uses.forget_early_writes()

    def start(self) -> None:
        paths = self.inventory.paths
        units = {path for module, path in paths.items() if is_fsdp_module(module)}
        self._slots = {}
        for name, parameter in self.inventory.parameters.items():
            for slot in parameter.slots:
                around = list(enclosing(self.inventory.name_of(slot)))
                unit = [path for path in around if path in units][:1]
                for path in (*around[:1], *unit):
                    self._slots.setdefault(path, {})[name] = slot
        self._uses.start(self.inventory)

    def before_forward(self) -> None:
        if not self._models_to_skip and self.step >= self._steps.stop:
            self._rank.end(Ending("finished"))
        self._end_stretch("forward")

    def enter(self, module: nn.Module, inputs: object) -> None:
        self._uses.calling.append(module)
        if self._records(module):
            path = self.inventory.paths[module]
            self._emit_value("input", path, _by_position(inputs), current_user_line())
            # This hook comes after FSDP2's own, which gathers the weights.
            hook = nn.Module.register_forward_pre_hook(module, lambda *_: self._note_used(module))
            self._calls.append(_Call(path, hook))

    def leave(self, module: nn.Module, output: object) -> None:
        self._uses.calling.pop()
        if self._records(module):
            call = self._calls.pop()
            call.hook.remove()
            self._emit_value("output", call.path, _by_position(output), _defined_at(module))

    def after_backward(self) -> None:
        for _, hook in self._hooked.values():
            hook.remove()
        if self._is_on:
            self.emit(UnreducedGradients(self._gradients))
        self._hooked, self._gradients = {}, {}
        self._end_stretch("backward")

    def before_update(self, optimizer: Optimizer) -> None:
        self._uses.optimizers[optimizer] = None
        if self._is_on:
            self.emit(self._state_of(optimizer))
        self._end_stretch("before update")
        self._uses.is_in_optimizer = True

    def after_update(self, optimizer: Optimizer) -> None:
        self._uses.is_in_optimizer = False
        self._end_stretch("after update")

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._uses.optimizers[optimizer] = None

    def after_step(self) -> None:
        self._uses.is_in_optimizer = False
        self._end_stretch("close")
        self._uses.is_on = not self._models_to_skip and self.step + 1 in self._steps

    def _records(self, module: nn.Module) -> bool:
        """A wrapper shares its path with the user's module, which stands for both."""
        return self._is_on and module in self.inventory.paths and unwrapped(module) is module

    def _note_used(self, module: nn.Module) -> None:
        with self.own_code():
            path = self._calls[-1].path
            slots = self._slots.get(path, {})
            held = {name: getattr(*slot, None) for name, slot in slots.items()}
            weights = {name: each for name, each in held.items() if isinstance(each, Tensor)}
            buffers = {self.inventory.name_of(slot): each for slot, each in buffers_of([module])}
            for name, weight in weights.items():
                self._uses.note_gathered(name, weight)
                self._hook_gradient(name, weight)
            self._emit_value("weight", path, weights, current_user_line())
            self._emit_value("buffer", path, buffers, current_user_line())

    def _hook_gradient(self, name: str, weight: Tensor) -> None:
        def add(gradient: Tensor | None) -> None:
            with self.own_code():
                if gradient is not None and (found := sketch(gradient)):
                    # FSDP1 makes new views for each call of a unit, and each has a gradient.
                    earlier = self._gradients.get(name)
                    self._gradients[name] = earlier + found if earlier else found

        if torch.is_grad_enabled() and weight.requires_grad and id(weight) not in self._hooked:
            self._hooked[id(weight)] = weight, weight.register_hook(add)

    def _emit_value(
        self, kind: ValueKind, path: str, tensors: Mapping[str, Tensor], location: Location | None
    ) -> None:
        caller = self._calls[-1].path if self._calls else None
        if sketches := {name: sketch(tensor) for name, tensor in tensors.items()}:
            self.emit(Value(kind, path, caller, sketches, location))

    def _end_stretch(self, boundary: Boundary) -> None:
        self._uses.begin_stretch()
        if not self._is_on:
            return
        shards = {}
        for name, parameter in self.inventory.parameters.items():
            weight = comparable(parameter)
            checksum = digest(as_array(weight))
            if name not in self._stored or self._stored[name][0] != checksum:
                self._stored[name] = checksum, shard_sketch(parameter, weight)
            shards[name] = self._stored[name][1]
        location = current_user_line()
        self.emit(StoredWeights(self.step, boundary, shards, location, torch.is_grad_enabled()))

    def _state_of(self, optimizer: Optimizer) -> OptimizerState:
        groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
        tensors: dict[str, dict[str, Shard]] = {}
        numbers: dict[str, dict[str, object]] = {}
        for name, parameter in self.inventory.held_by(optimizer).items():
            numbers[name], tensors[name] = hyperparameters(groups[parameter.handle]), {}
            state = optimizer.state.get(parameter.handle)
            for key, value in state.items() if isinstance(state, Mapping) else ():
                if isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim):
                    numbers[name][str(key)] = float(value)
                elif isinstance(value, Tensor) and (part := parameter.part_of(value)) is not None:
                    tensors[name][str(key)] = shard_sketch(parameter, part)
        return OptimizerState(tensors, numbers)


def _by_position(tree: object) -> dict[str, Tensor]:
    return {str(position): tensor for position, tensor in enumerate(tensors_in(tree))}


def _defined_at(module: nn.Module) -> Location | None:
    """Where the user has written the module's forward, or else where it is called."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    lines = [(code.co_filename, code.co_firstlineno)] if code else []
    return innermost_user_line(lines) or current_user_line()
