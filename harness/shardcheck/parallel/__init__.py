"""How each parallelism lays a model out over the ranks. `fsdp.py` is the only one so far.

The other packages learn the layout from two places: the `region` of each `LocalParameter`, and
`batch_numbers`. Together these make a run's `Topology`.
"""


def batch_numbers(world_size: int) -> tuple[int, ...]:
    """For each rank, which batch it trains on. Under FSDP every rank has its own."""
    return tuple(range(world_size))
