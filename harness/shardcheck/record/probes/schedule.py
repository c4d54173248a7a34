"""The learning rates of each step, and what sets them."""

from torch import Tensor
from torch.optim import Optimizer

from shardcheck.data.facts import Rates
from shardcheck.record.probes.probe import Probe


class RateProbe(Probe):
    """Notes each parameter's learning rate at each step."""

    def before_update(self, optimizer: Optimizer) -> None:
        rates, are_below_base = {}, False
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), int | float | Tensor):
                rate = float(group["lr"])
                rates.update(dict.fromkeys(group["params"], rate))
                are_below_base |= rate < float(group.get("initial_lr") or 0)
        handles = ((name, each.handle) for name, each in self.inventory.parameters.items())
        if by_name := {name: rates[handle] for name, handle in handles if handle in rates}:
            self.emit(Rates(self.step, by_name, are_below_base))
