"""How each parallelism lays a model out over the ranks.

The other packages learn the layout from two places: the `region` of each `LocalParameter`, and
`current_topology`.
"""

import torch.distributed as dist

from shardcheck.data.topology import Topology


def current_topology() -> Topology:
    """Which ranks of this run share a batch. Under FSDP every rank has its own."""
    return Topology(range(dist.get_world_size()))
