"""Whether a program clears its gradients."""

from shardcheck.data.schedule import Uncleared
from shardcheck.parallel.parameters import LocalParameter, local_part
from shardcheck.record.arrays import as_array
from shardcheck.record.probes.probe import Probe


class ClearingProbe(Probe):
    """Looks at the gradients before each backward, so it does not matter what clears them."""

    def set_up(self) -> None:
        self._kept: list[str] | None = None

    def start(self) -> None:
        self._kept = None

    def before_backward(self) -> None:
        parameters = self.inventory.parameters
        names = parameters if self._kept is None else self._kept
        self._kept = [name for name in names if _has_gradient(parameters[name])]

    def after_step(self) -> None:
        if self._kept:
            self.emit(Uncleared(self.step, frozenset(self._kept)))
        self._kept = None


def _has_gradient(parameter: LocalParameter) -> bool:
    gradient = parameter.handle.grad
    return gradient is not None and bool(as_array(local_part(gradient)).any())
