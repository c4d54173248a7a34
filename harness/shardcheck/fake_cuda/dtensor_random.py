"""Random operators on DTensors, which torch coordinates between ranks only on CUDA.

There, replicas draw the same numbers and shards draw different ones, provided that the ranks have
one seed. At the first such operator, torch gives them rank 0's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import _dispatch, _random
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.fake_cuda.devices import DeviceMap
from shardcheck.patching import override

_SEEDS = 1 << 62


def track_random_operators(place: DeviceMap) -> None:
    """A program that has not asked for CUDA keeps what torch does on a CPU."""
    for module in (_random, _dispatch):
        override(module, "is_rng_supported_mesh", lambda _mesh: place.is_used)
    override(_random, "OffsetBasedRNGTracker", _Tracker)


class _Tracker:
    """Stands in for `OffsetBasedRNGTracker`. The CPU's generator has no offset to skip to.

    So each operator takes one number from the generator, which seeds the draw of each shard.
    """

    distribute_region_enabled = True

    def __init__(self, _mesh: object, run_state_sync: bool = True) -> None:
        # The generator also stands for the host's, which draws each rank's own data. So it keeps
        # its state, and until it is seeded again, rank 0's numbers are used in place of its own.
        self._replaced_seed: int | None = None
        self._rank_zeros = torch.Generator()
        self._replacements: dict[int, int] = {}
        if run_state_sync:
            self._synchronise()

    def _synchronise(self) -> None:
        with _disable_current_modes():
            world = dist.distributed_c10d._get_default_group()
            states = [torch.get_rng_state() for _ in range(world.size())]
            world.allgather([states], [torch.get_rng_state()]).wait()
            self._rank_zeros.set_state(states[0])
            if not all(state.equal(states[0]) for state in states):
                self._replaced_seed = torch.initial_seed()

    def _manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        with _disable_current_modes():
            seed = self._next_seed(generator) + _shard_index(spec)
            state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(state)

    def _next_seed(self, generator: torch.Generator | None) -> int:
        own = _draw(generator)
        if generator is not None or torch.initial_seed() != self._replaced_seed:
            return own
        # Activation checkpointing rewinds the generator, and must get the same number again.
        if own not in self._replacements:
            self._replacements[own] = _draw(self._rank_zeros)
        return self._replacements[own]


def _draw(generator: torch.Generator | None) -> int:
    return int(torch.randint(_SEEDS, (), generator=generator, device="cpu"))


def _shard_index(spec: Any) -> int:
    """A number that exactly the replicas of this rank's shard share."""
    index = 0
    for dim, placement in enumerate(spec.placements):
        if not (placement.is_replicate() or placement.is_partial()):
            index = index * spec.mesh.size(dim) + spec.mesh.get_local_rank(dim)
    return index
