"""Sees a unit compute with weights that were gathered before its shards last changed."""

from typing import NamedTuple

from torch import nn

from shardcheck.data.events import Collective
from shardcheck.data.facts import StaleGather
from shardcheck.data.finding import Location
from shardcheck.parallel.fsdp import LiveUnit
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import comparable
from shardcheck.record.collectives import calling_unit
from shardcheck.record.fingerprints import glimpse
from shardcheck.record.probes.probe import Probe


class _LeftGathered(NamedTuple):
    unit: LiveUnit
    shards: dict[str, bytes]
    location: Location | None


class StaleGatherProbe(Probe):
    """It needs no tolerance, so it sees an average that moves too slowly to show in outputs."""

    def set_up(self) -> None:
        self._left: dict[object, _LeftGathered] = {}  # By the unit's `core`.

    def after_forward(self) -> None:
        for unit in self.inventory.units:
            if unit.core not in self._left and unit.holds_gathered_weights:
                self._left[unit.core] = _LeftGathered(unit, self._shards(unit), current_user_line())

    def before_collective(self, call: Collective) -> None:
        if self._left and call.operation == "all_gather":
            self._left.pop(calling_unit(), None)

    def after_backward(self) -> None:
        self._left = {core: e for core, e in self._left.items() if e.unit.holds_gathered_weights}

    def enter(self, module: nn.Module, inputs: object) -> None:
        for unit, before, location in self._left.values():
            if module in unit.modules and unit.holds_gathered_weights:
                now = self._shards(unit)
                if names := tuple(name for name in now if now[name] != before.get(name, now[name])):
                    self.emit_once(StaleGather(names, location, current_user_line()))

    def _shards(self, unit: LiveUnit) -> dict[str, bytes]:
        owners, parameters = self.inventory.owners, self.inventory.parameters
        names = (name for name in owners if owners[name].core is unit.core)
        return {name: glimpse(comparable(parameters[name])) for name in names}
