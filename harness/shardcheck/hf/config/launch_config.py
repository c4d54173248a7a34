"""A config once it is read, and how its device mesh is scaled down to a few local ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardcheck.data.finding import Finding, Location
from shardcheck.hf.config.settings import Settings

_RANKS_PER_DIM = 2
"""Local ranks along each dimension of the mesh: the fewest that can disagree."""
_DROPPED_VARIABLES = (
    "ACCELERATE_CPU_AFFINITY",
    "ACCELERATE_DYNAMO_",
    "ACCELERATE_FP8_",
    "ACCELERATE_USE_MEGATRON_LM",
    "PARALLELISM_CONFIG_",
)
"""Prefixes of the launcher's variables for features that a local run leaves out or resizes."""


class MeshShape(NamedTuple):
    """The data-parallel mesh. More than one replica means hybrid sharding (HSDP)."""

    replicas: int
    shards: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards

    def scaled_down(self) -> MeshShape:
        return MeshShape(min(self.replicas, _RANKS_PER_DIM), min(self.shards, _RANKS_PER_DIM))

    def on(self, ranks: int) -> MeshShape:
        """The nearest shape for another number of ranks. A hybrid one stays hybrid if it can."""
        if self.replicas == 1 or ranks == self.ranks:
            return MeshShape(self.replicas, ranks // self.replicas)
        for shards in (self.shards, ranks // _RANKS_PER_DIM):
            is_sharded = shards >= min(self.shards, _RANKS_PER_DIM)
            if is_sharded and shards < ranks and ranks % shards == 0:
                return MeshShape(ranks // shards, shards)
        return MeshShape(1, ranks)


def shape_of(settings: Settings) -> MeshShape:
    """The data-parallel ranks that the config asks for."""
    mesh, ranks = settings.mesh, settings.ranks or _RANKS_PER_DIM * settings.machines
    if any(size > 1 for size in mesh.values()):
        # FSDP shards over the context-parallel ranks too.
        return MeshShape(mesh["dp_replicate"], mesh["dp_shard"] * mesh["cp"])
    if settings.strategy.startswith("HYBRID"):
        return MeshShape(settings.machines, max(1, ranks // settings.machines))
    return MeshShape(1, ranks)


@dataclass(frozen=True)
class LaunchConfig:
    """The result of `read_config`."""

    path: str
    kind: Literal["accelerate", "trainer"]
    data: Mapping[str, Any]
    """The file's keys and values, after flags."""
    settings: Settings
    world_size: int
    """The number of local ranks to check the config on."""
    notes: tuple[str, ...]
    """The effective settings, and what was scaled down or left out."""
    full_size_notes: tuple[str, ...]
    """The notes that still hold on the config's own number of ranks."""
    file_notes: tuple[str, ...]
    """The notes that still hold when a script adds settings of its own."""
    findings: tuple[Finding, ...]
    classes_at: Location | None
    """The line that names the classes to wrap, unless a flag does."""

    @property
    def shape(self) -> MeshShape:
        return shape_of(self.settings)

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """The ids that the launcher puts into CUDA_VISIBLE_DEVICES. Empty for `all`."""
        written = str(self.data.get("gpu_ids"))
        return () if written in ("all", "None") else tuple(re.findall(r"[\w-]+", written))

    @property
    def environment(self) -> dict[str, str]:
        """What the launcher would set in each of the local ranks."""
        return self.environment_on(self.world_size)

    def environment_on(self, ranks: int) -> dict[str, str]:
        environment = {}
        for name, value in self.settings.environment.items():
            if not name.startswith(_DROPPED_VARIABLES):
                environment[name] = value
        precision = self.settings.precision
        environment["ACCELERATE_MIXED_PRECISION"] = "bf16" if precision == "fp8" else precision
        if self.settings.mesh and self.settings.version == 2:
            shape = self.shape.on(ranks)
            environment["PARALLELISM_CONFIG_DP_REPLICATE_SIZE"] = str(shape.replicas)
            environment["PARALLELISM_CONFIG_DP_SHARD_SIZE"] = str(shape.shards)
        return environment
