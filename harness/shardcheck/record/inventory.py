"""Gives the modules, units and parameters of a live model the FQNs of the unwrapped model."""

import math
from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.layout import Layout, Parameter, Unit, is_within
from shardcheck.parallel.fsdp import LiveUnit, units_in
from shardcheck.parallel.parameters import (
    LocalParameter,
    Slot,
    buffers_of,
    class_name,
    dtype_name,
    join_path,
    local_part,
    module_paths,
    parameter_slots,
    tensor_in,
)


class Inventory:
    """The modules, units and parameters under `roots`, whose keys are prefixes for the FQNs.

    If `anchor` is among the modules, the FQNs inside it start from it, whatever has wrapped it.
    """

    def __init__(self, roots: Mapping[str, nn.Module], anchor: nn.Module | None = None) -> None:
        self.prefixes = set(roots)
        # Each module under each of its paths, parents first.
        self._visits: list[tuple[str, nn.Module]] = []
        for prefix, root in roots.items():
            self._visits += module_paths(root, prefix)
        base = next((path for path, module in self._visits if module is anchor), "")
        for index, (path, module) in enumerate(self._visits):
            if base and is_within(path, base):
                self._visits[index] = path.removeprefix(base).lstrip("."), module
        self._modules = list(dict.fromkeys(module for _, module in self._visits))
        self.paths = {module: path for path, module in reversed(self._visits)}
        """The first path of each module."""
        self.units = [unit for root in roots.values() for unit in units_in(root)]
        self.parameters: dict[str, LocalParameter] = {}
        """By FQN, in the order of the modules. A tied parameter has only its first FQN."""
        self.owners: dict[str, LiveUnit] = {}
        """The unit of each parameter that FSDP manages."""
        self._list_parameters()

    def _list_parameters(self) -> None:
        managed: dict[LocalParameter, LiveUnit] = {}
        for unit in self.units:
            for parameter in unit.parameters():
                # A unit keeps the parameters of a module that has since been replaced.
                if any(module in self.paths for module, _ in parameter.slots):
                    managed[parameter] = unit
        managed_slots = {slot for parameter in managed for slot in parameter.slots}
        unmanaged: dict[Tensor, list[Slot]] = {}
        for module in self._modules:
            for slot in parameter_slots(module):
                if slot not in managed_slots:
                    unmanaged.setdefault(tensor_in(slot), []).append(slot)
        order = {module: index for index, module in enumerate(self._modules)}

        def position(slot: Slot) -> int:
            return order.get(slot[0], 0)

        everything = [*managed, *map(LocalParameter, unmanaged.values())]
        for parameter in sorted(everything, key=lambda each: min(map(position, each.slots))):
            name = self.name_of(min(parameter.slots, key=position))
            self.parameters[name] = parameter
            if parameter in managed:
                self.owners[name] = managed[parameter]

    def name_of(self, slot: Slot) -> str:
        module, attribute = slot
        return join_path(self.paths.get(module, class_name(module)), attribute)

    def held_by(self, optimizer: Optimizer) -> dict[str, LocalParameter]:
        tensors = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        return {name: each for name, each in self.parameters.items() if each.handle in tensors}

    def buffers(self) -> dict[str, Tensor]:
        return {
            self.name_of(slot): local_part(buffer)
            for slot, buffer in buffers_of(self._modules)
            if not (buffer.is_meta or isinstance(buffer, nn.UninitializedBuffer))
        }

    def layout(self) -> Layout:
        """The inventory as plain data, for the trace."""
        # Wrappers share a path with the user's module, which is visited last and so wins.
        classes = {path: class_name(module) for path, module in self._visits}
        members: dict[LiveUnit, list[str]] = {unit: [] for unit in self.units}
        for name, owner in self.owners.items():
            members[owner].append(name)
        units = {unit: self._describe_unit(unit, names, classes) for unit, names in members.items()}
        wrapped = [path for unit in units.values() for path in unit.modules]
        parameters = {}
        for name, parameter in self.parameters.items():
            unit = units[self.owners[name]].name if name in self.owners else None
            parameters[name] = Parameter(
                name=name,
                aliases=tuple(sorted({self.name_of(slot) for slot in parameter.slots} - {name})),
                shape=parameter.shape,
                dtype=str(dtype_name(parameter.weight().dtype)),
                trainable=parameter.handle.requires_grad,
                unit=unit,
                ignored=unit is None and any(is_within(name, path) for path in wrapped),
            )
        return Layout(tuple(units.values()), parameters, classes)

    def _describe_unit(self, unit: LiveUnit, names: list[str], classes: Mapping[str, str]) -> Unit:
        paths = tuple(self.paths[module] for module in unit.modules if module in self.paths)
        numel = sum(math.prod(self.parameters[name].shape) for name in names)
        return Unit(paths, classes[paths[0]], tuple(names), numel, unit.settings)
