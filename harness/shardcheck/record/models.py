"""Finds the models of a program from the modules that it calls."""

import gc

from torch import nn

from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.parameters import class_name, parameter_slots, unwrapped
from shardcheck.record.inventory import Inventory


class Models:
    def __init__(self) -> None:
        self.anchor: nn.Module | None = None
        """The unwrapped model, if the program has told us."""
        self.inventory = Inventory({})
        self._roots: dict[str, nn.Module] = {}
        self._slots = 0

    def forget(self) -> None:
        self._roots = {}
        self.inventory = Inventory({})

    def is_new(self, module: nn.Module) -> bool:
        known = self.inventory.paths
        return module not in known and any(
            part not in known and (is_fsdp_module(part) or parameter_slots(part))
            for part in module.modules()
        )

    def add(self, root: nn.Module) -> None:
        """The first model that trains keeps its own names; the others are named by class."""
        inside = set(root.modules())
        self._roots = {name: known for name, known in self._roots.items() if known not in inside}
        trains = any(parameter.requires_grad for parameter in root.parameters())
        name = ""
        if name in self._roots or not (trains or self.anchor in inside):
            name = class_name(unwrapped(root))
            name += f"#{len(self._roots) + 1}" * (name in self._roots)
        self._roots[name] = root
        self._take_stock()

    def has_grown(self) -> bool:
        """Whether parameters have been added since the last look."""
        if self._count_slots() == self._slots:
            return False
        before = set(self.inventory.parameters)
        self._take_stock()
        return not before.issuperset(self.inventory.parameters)

    def _take_stock(self) -> None:
        self.inventory = Inventory(self._roots, self.anchor)
        self._slots = self._count_slots()

    def _count_slots(self) -> int:
        return sum(1 for root in self._roots.values() for _ in root.parameters())


def outermost(module: nn.Module) -> nn.Module:
    """The largest model that contains `module`. Modules do not know their parents."""
    gc.collect()
    parents: dict[nn.Module, list[nn.Module]] = {}
    for candidate in gc.get_objects():
        if issubclass(type(candidate), nn.Module) and "_modules" in vars(candidate):
            for child in candidate.children():
                parents.setdefault(child, []).append(candidate)
    ancestors = [module]
    for ancestor in ancestors:
        ancestors.extend(parent for parent in parents.get(ancestor, ()) if parent not in ancestors)
    return max(ancestors, key=lambda ancestor: sum(1 for _ in ancestor.modules()))
