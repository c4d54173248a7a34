"""Finds the models of a program from the modules that it calls."""

import gc

from torch import nn

from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.parameters import class_name, parameter_slots, unwrapped
from shardcheck.record.inventory import Inventory


class Models:
    """The root modules found so far, and the inventory of all of them together."""

    def __init__(self) -> None:
        self.anchor: nn.Module | None = None
        """The unwrapped model, from which FQNs start, if the program has named one."""
        self.inventory = Inventory({})
        self._roots: dict[str, nn.Module] = {}
        self._parameter_count = 0

    def forget(self) -> None:
        self._roots = {}
        self.inventory = Inventory({})

    def is_new(self, module: nn.Module) -> bool:
        """Whether the module brings parameters or FSDP units that are not in the inventory."""
        known = self.inventory.paths
        return module not in known and any(
            part not in known and (is_fsdp_module(part) or parameter_slots(part))
            for part in module.modules()
        )

    def add(self, root: nn.Module) -> None:
        """The first trainable model keeps its own FQNs. Others get their class name as a prefix."""
        inside = set(root.modules())
        self._roots = {name: known for name, known in self._roots.items() if known not in inside}
        trains = any(parameter.requires_grad for parameter in root.parameters())
        name = ""
        if name in self._roots or not (trains or self.anchor in inside):
            name = class_name(unwrapped(root))
            if name in self._roots:
                name += f"#{len(self._roots) + 1}"
        self._roots[name] = root
        self._update_inventory()

    def has_grown(self) -> bool:
        """Brings the inventory up to date, and returns whether it has gained parameters."""
        if self._count_parameters() == self._parameter_count:
            return False
        before = set(self.inventory.parameters)
        self._update_inventory()
        return not before.issuperset(self.inventory.parameters)

    def _update_inventory(self) -> None:
        self.inventory = Inventory(self._roots, self.anchor)
        self._parameter_count = self._count_parameters()

    def _count_parameters(self) -> int:
        return sum(1 for root in self._roots.values() for _ in root.parameters())


def outermost(module: nn.Module) -> nn.Module:
    """The largest module that contains `module`.

    Modules do not know their parents, so this searches the garbage collector's objects.
    """
    gc.collect()
    parents: dict[nn.Module, list[nn.Module]] = {}
    for candidate in gc.get_objects():
        if issubclass(type(candidate), nn.Module) and "_modules" in vars(candidate):
            for child in candidate.children():
                parents.setdefault(child, []).append(candidate)
    ancestors = [module]
    for ancestor in ancestors:  # Breadth-first: `ancestors` grows during the loop.
        ancestors.extend(parent for parent in parents.get(ancestor, ()) if parent not in ancestors)
    return max(ancestors, key=lambda ancestor: sum(1 for _ in ancestor.modules()))
