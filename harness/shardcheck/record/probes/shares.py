"""Which ranks hold the parts of each parameter."""

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardcheck.data.schedule import Share, Shares
from shardcheck.record.arrays import as_array
from shardcheck.record.probes.probe import Probe


class ShareProbe(Probe):
    """A name does not identify a parameter: the stages of a pipeline may all have a `0.weight`."""

    def start(self) -> None:
        shares = {}
        for name, parameter in self.inventory.parameters.items():
            if isinstance(handle := parameter.handle, DTensor):
                shares[name] = Share(ranks_of(handle), parameter.region)
            elif unit := self.inventory.owners.get(name):
                ranks = frozenset[int]().union(*map(dist.get_process_group_ranks, unit.groups))
                shares[name] = Share(ranks, parameter.region)
        self.emit(Shares(shares))


def ranks_of(tensor: DTensor) -> frozenset[int]:
    return frozenset(as_array(tensor.device_mesh.mesh).ravel().tolist())
