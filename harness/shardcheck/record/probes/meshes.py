"""The probe behind the report's `parallelism`."""

from shardcheck.data.parallelism import Parallelism
from shardcheck.parallel.meshes import MeshWatcher
from shardcheck.record.inventory import Inventory
from shardcheck.record.probes.probe import Probe


class MeshProbe(Probe):
    """Emits `Parallelism` as the model is first called, and again if a step reveals more."""

    def set_up(self) -> None:
        self._watcher = MeshWatcher()

    def start(self) -> None:
        self.emit_once(parallelism_of(self.inventory, self._watcher))

    def after_step(self) -> None:
        self.start()


def parallelism_of(inventory: Inventory, watcher: MeshWatcher) -> Parallelism:
    handles = (parameter.handle for parameter in inventory.parameters.values())
    return watcher.observe(inventory.paths, inventory.units, handles)
