"""A config once it is read, and how its device mesh is scaled down to a few local ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
    "PARALLELISM_CONFIG_SP_",
)
"""Prefixes of the launcher's variables for features that a local run leaves out."""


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


class Mesh(NamedTuple):
    """The whole mesh, outermost first. The ranks along `cp` and `tp` share a batch."""

    data: MeshShape
    cp: int = 1
    tp: int = 1

    @property
    def ranks(self) -> int:
        return self.data.ranks * self.cp * self.tp

    @property
    def sizes(self) -> dict[str, int]:
        """By accelerate's names."""
        data = {"dp_replicate": self.data.replicas, "dp_shard": self.data.shards}
        return {**data, "cp": self.cp, "tp": self.tp}

    def without(self, dimension: str) -> Mesh:
        if dimension == "tp":
            return self._replace(tp=1)
        # FSDP shards over the context-parallel ranks too, and goes on doing so.
        return Mesh(MeshShape(self.data.replicas, self.data.shards * self.cp), 1, self.tp)

    def scaled_down(self) -> Mesh:
        cp, tp = (min(size, _RANKS_PER_DIM) for size in (self.cp, self.tp))
        return Mesh(self.data.scaled_down(), cp, tp)

    def on(self, ranks: int) -> Mesh:
        """The nearest mesh for another number of ranks, with the dimensions that fit."""
        if ranks == self.ranks:
            return self
        _, cp, tp = self.scaled_down()
        if ranks % (cp * tp) == 0:
            mesh = Mesh(self.data.on(ranks // (cp * tp)), cp, tp)
            # accelerate needs a dimension to shard over, and with replicas that must be dp_shard.
            if cp * tp == 1 or mesh.data.shards > 1 or (cp > 1 and mesh.data.replicas == 1):
                return mesh
        return self.without("tp" if tp > 1 else "cp").on(ranks)

    def with_data_ranks_for(self, ranks: int) -> Mesh:
        """Like `on`, but `cp` and `tp` keep their sizes if the ranks allow it."""
        data_ranks, rest = divmod(ranks, self.cp * self.tp)
        if rest or (data_ranks == 1 and self.cp == 1):
            return self.on(ranks)
        return self._replace(data=self.data.on(data_ranks))


def mesh_of(settings: Settings) -> Mesh:
    """The mesh that the config asks for."""
    sizes, ranks = settings.mesh, settings.ranks or _RANKS_PER_DIM * settings.machines
    if any(size > 1 for size in sizes.values()):
        return Mesh(MeshShape(sizes["dp_replicate"], sizes["dp_shard"]), sizes["cp"], sizes["tp"])
    if settings.strategy.startswith("HYBRID"):
        return Mesh(MeshShape(settings.machines, max(1, ranks // settings.machines)))
    return Mesh(MeshShape(1, ranks))


@dataclass(frozen=True)
class LaunchConfig:
    """The result of `read_config`."""

    path: str
    kind: Literal["accelerate", "trainer"]
    data: Mapping[str, Any]
    """The file's keys and values, after flags."""
    settings: Settings
    mesh: Mesh
    """The config's mesh at full size, without the dimensions that cannot be exercised."""
    dry_run_mesh: Mesh
    """The same for a dry run, which can apply tensor parallelism where accelerate cannot."""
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
    is_for_dry_run: bool = False

    def for_dry_run(self) -> LaunchConfig:
        """The config on its own ranks and mesh."""
        mesh, notes = self.dry_run_mesh, self.full_size_notes
        return replace(self, mesh=mesh, world_size=mesh.ranks, notes=notes, is_for_dry_run=True)

    def mesh_on(self, ranks: int) -> Mesh:
        return self.mesh.with_data_ranks_for(ranks) if self.is_for_dry_run else self.mesh.on(ranks)

    @property
    def shape(self) -> MeshShape:
        """The ranks over which FSDP replicates and shards."""
        return self.mesh.without("cp").data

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
            for name, size in self.mesh_on(ranks).sizes.items():
                environment[f"PARALLELISM_CONFIG_{name.upper()}_SIZE"] = str(size)
        return environment
