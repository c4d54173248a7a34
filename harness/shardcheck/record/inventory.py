"""Names everything in a live model as the unsharded model would."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from shardcheck.data.layout import Layout, Parameter, Unit, is_within
from shardcheck.parallel.fsdp import LiveUnit, units_in
from shardcheck.parallel.parameters import (
    LocalParameter,
    Slot,
    class_name,
    dtype_name,
    join_path,
    local_part,
    module_paths,
    parameter_slots,
    tensor_in,
)


class Inventory:
    """The modules, units and parameters under some roots, each given with its name prefix.

    If `anchor` is among the modules, its names start from it, whatever has wrapped it.
    """

    def __init__(self, roots: Mapping[str, nn.Module], anchor: nn.Module | None = None) -> None:
        self._visits = [pair for name, root in roots.items() for pair in module_paths(root, name)]
        if base := next((path for path, module in self._visits if module is anchor), ""):
            self._visits = [
                (path.removeprefix(base).lstrip(".") if is_within(path, base) else path, module)
                for path, module in self._visits
            ]
        self.paths: dict[nn.Module, str] = {module: path for path, module in self._visits[::-1]}
        self.units = [unit for root in roots.values() for unit in units_in(root)]
        self.parameters: dict[str, LocalParameter] = {}
        self.owners: dict[str, LiveUnit] = {}
        self._list_parameters()

    def _list_parameters(self) -> None:
        found = [
            (unit, parameter)
            for unit in self.units
            for parameter in unit.parameters()
            # A unit keeps the parameters of a module that has since been replaced.
            if any(module in self.paths for module, _ in parameter.slots)
        ]
        managed = {slot for _, parameter in found for slot in parameter.slots}
        loose: dict[Tensor, list[Slot]] = {}
        for module in dict.fromkeys(module for _, module in self._visits):
            for slot in parameter_slots(module):
                if slot not in managed:
                    loose.setdefault(tensor_in(slot), []).append(slot)
        order = {module: index for index, (_, module) in reversed(list(enumerate(self._visits)))}
        everything = [*found, *((None, LocalParameter(slots)) for slots in loose.values())]
        for unit, parameter in sorted(everything, key=lambda pair: self._first(pair[1], order)):
            name = self.name_of(min(parameter.slots, key=lambda slot: order.get(slot[0], 0)))
            self.parameters[name] = parameter
            if unit is not None:
                self.owners[name] = unit

    @staticmethod
    def _first(parameter: LocalParameter, order: Mapping[nn.Module, int]) -> int:
        return min(order.get(module, 0) for module, _ in parameter.slots)

    def name_of(self, slot: Slot) -> str:
        module, attribute = slot
        return join_path(self.paths.get(module, class_name(module)), attribute)

    def buffers(self) -> dict[str, Tensor]:
        return {
            self.name_of((module, name)): local_part(buffer)
            for module in dict.fromkeys(module for _, module in self._visits)
            for name, buffer in module.named_buffers(recurse=False)
            if not (buffer.is_meta or isinstance(buffer, nn.UninitializedBuffer))
        }

    def layout(self) -> Layout:
        # The innermost of the modules at one path is the user's own.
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
