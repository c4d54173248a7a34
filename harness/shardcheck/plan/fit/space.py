"""The ways to shard a model over a cluster, among which `fit` chooses."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from shardcheck.data.fit import Choice
from shardcheck.errors import BadInput
from shardcheck.options import GPUS_PER_NODE, require_count
from shardcheck.parallel.wrapping import block_classes, layers_of
from shardcheck.plan.rank import MAX_FAKE_RANKS

_WORTH_A_UNIT = 0.1
"""A part of a layer can be a unit if it holds at least this share of the layer's parameters."""

Classes = tuple[str, ...]


@dataclass(frozen=True)
class Cluster:
    ranks: int
    per_node: int
    tp: int = 1
    cp: int = 1

    @classmethod
    def of(cls, ranks: int, per_node: int | None, tp: int = 1, cp: int = 1) -> "Cluster":
        require_count("ranks", ranks, MAX_FAKE_RANKS)
        if per_node is None:
            per_node = math.gcd(ranks, GPUS_PER_NODE) if ranks > GPUS_PER_NODE else ranks
        require_count("GPUs on a node", per_node)
        if ranks > per_node and ranks % per_node:
            cause = f"{ranks} ranks do not fill nodes of {per_node} GPUs."
            raise BadInput(cause, "give -n a multiple of --gpus-per-node.")
        return cls(ranks, min(per_node, ranks), tp, cp)

    @property
    def nodes(self) -> int:
        return self.ranks // self.per_node

    @property
    def fsdp_ranks(self) -> int:
        """FSDP shards and replicates over all ranks but those of tensor parallelism."""
        return self.ranks // self.tp


def unit_classes(model: nn.Module) -> list[Classes]:
    """The repeated layers, and as a finer choice their large parts, such as attention and MLP."""
    parts: dict[str, None] = {}
    for layer in layers_of(model):
        for part in layer.children():
            is_large = _size(part) >= _WORTH_A_UNIT * _size(layer)
            if is_large and type(part).__module__.startswith("torch."):
                return [block_classes(model)]  # By its class it would be every `Linear`.
            if is_large:
                parts[type(part).__name__] = None
    return [block_classes(model), tuple(parts)] if len(parts) > 1 else [block_classes(model)]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def choices(
    cluster: Cluster, version: int, units: list[Classes], may_offload: bool
) -> Iterator[Choice]:
    both = (False, True)
    settings = (units, both, _shard_counts(cluster, version), both, both[: 1 + may_offload])
    for classes, reshard, shards, checkpointing, offload in itertools.product(*settings):
        if classes or not checkpointing:  # accelerate checkpoints the units.
            replicas = cluster.fsdp_ranks // shards
            yield Choice(version, classes, reshard, replicas, shards, checkpointing, offload)


def _shard_counts(cluster: Cluster, version: int) -> list[int]:
    """The sizes of a hybrid group that lies within a node or takes whole nodes, and all ranks."""
    everyone, counts = cluster.fsdp_ranks, []
    for shards in range(2 * cluster.cp, everyone, cluster.cp):
        span = shards * cluster.tp
        is_aligned = cluster.per_node % span == 0 or span % cluster.per_node == 0
        # Under accelerate, FSDP1's hybrid group is always one node.
        if everyone % shards == 0 and (is_aligned if version == 2 else span == cluster.per_node):
            counts.append(shards)
    return [*counts, everyone]
