"""A config once it is read: how to launch it on a few local ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardcheck.data.finding import Finding, Location
from shardcheck.hf.config.settings import Settings

_FEW = 2
"""Ranks along each dimension: the fewest that can disagree."""
_NOT_HERE = (
    "ACCELERATE_CPU_AFFINITY",
    "ACCELERATE_DYNAMO_",
    "ACCELERATE_FP8_",
    "ACCELERATE_USE_MEGATRON_LM",
    "PARALLELISM_CONFIG_",
)


class Shape(NamedTuple):
    replicas: int
    shards: int

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards

    def scaled_down(self) -> Shape:
        return Shape(min(self.replicas, _FEW), min(self.shards, _FEW))

    def on(self, ranks: int) -> Shape:
        """This shape on another number of ranks: hybrid, if it is and those ranks can be."""
        if self.replicas == 1 or ranks == self.ranks:
            return Shape(self.replicas, ranks // self.replicas)
        for shards in (self.shards, ranks // _FEW):
            if min(self.shards, _FEW) <= shards < ranks and ranks % shards == 0:
                return Shape(ranks // shards, shards)
        return Shape(1, ranks)


def shape_of(settings: Settings) -> Shape:
    """The data-parallel ranks that the config asks for."""
    mesh, ranks = settings.mesh, settings.ranks or _FEW * settings.machines
    if any(size > 1 for size in mesh.values()):
        # FSDP shards over the context-parallel ranks too.
        return Shape(mesh["dp_replicate"], mesh["dp_shard"] * mesh["cp"])
    if settings.strategy.startswith("HYBRID"):
        return Shape(settings.machines, max(1, ranks // settings.machines))
    return Shape(1, ranks)


@dataclass(frozen=True)
class LaunchConfig:
    path: str
    kind: Literal["accelerate", "trainer"]
    data: Mapping[str, Any]
    """The file's keys and values, after flags."""
    settings: Settings
    world_size: int
    """The number of local ranks to check it on."""
    notes: tuple[str, ...]
    """The effective settings, and what was scaled down or left out."""
    full_size_notes: tuple[str, ...]
    """Those that still hold on the config's own number of ranks."""
    file_notes: tuple[str, ...]
    """Those that still hold when a script adds settings of its own."""
    findings: tuple[Finding, ...]
    classes_at: Location | None
    """The line that names the classes to wrap, unless a flag does."""

    @property
    def shape(self) -> Shape:
        return shape_of(self.settings)

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """Empty for `all`. The launcher puts them into CUDA_VISIBLE_DEVICES."""
        written = str(self.data.get("gpu_ids"))
        return () if written in ("all", "None") else tuple(re.findall(r"[\w-]+", written))

    @property
    def ranks_per_node(self) -> int:
        return self.shape.on(self.world_size).shards

    @property
    def environment(self) -> dict[str, str]:
        """What the launcher would set in each of the local ranks."""
        return self.environment_on(self.world_size)

    def environment_on(self, ranks: int) -> dict[str, str]:
        environment = {
            name: value
            for name, value in self.settings.environment.items()
            if not name.startswith(_NOT_HERE)
        }
        precision = self.settings.precision
        environment["ACCELERATE_MIXED_PRECISION"] = "bf16" if precision == "fp8" else precision
        if self.settings.mesh and self.settings.version == 2:
            shape = self.shape.on(ranks)
            environment["PARALLELISM_CONFIG_DP_REPLICATE_SIZE"] = str(shape.replicas)
            environment["PARALLELISM_CONFIG_DP_SHARD_SIZE"] = str(shape.shards)
        return environment
