"""A set-up's cost and peak, worked out from the dry run of a similar one.

That **base** has the same units and checkpointing, reshards, shards over all ranks and offloads
nothing. A peak from here only decides whether a set-up gets a dry run of its own.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from shardcheck.data.fit import Choice, Cost
from shardcheck.data.layout import Layout, Unit, is_within
from shardcheck.data.memory import SHARDED_PARTS, Moment, Part
from shardcheck.plan.fit.space import Cluster
from shardcheck.plan.rank import DryRun

# Nominal speeds for each second, of the order of a node of H100s. Only their ratios matter.
_GPU_LINK = 300e9
_NODE_LINK = 100e9
_HOST_LINK = 25e9
_FLOPS = 400e12
_UPDATES_ON_THE_HOST = 0.5e9
"""The parameters that one rank's share of the CPU cores updates."""

_PIXELS_IN_A_PATCH = 3 * 16 * 16


def base_of(choice: Choice) -> Choice:
    shards = choice.replicas * choice.shards
    return replace(choice, reshard=True, replicas=1, shards=shards, offload=False)


def cost_of(choice: Choice, run: DryRun, cluster: Cluster) -> Cost:
    """`run` is any base: finer units send the same bytes. The collectives are taken for rings."""
    layout = run.layout
    assert layout is not None
    regathered = _resharded(layout) if choice.reshard else []
    gathered = sum(_gathered_bytes(unit, layout) for unit in (*layout.units, *regathered))
    reduced = sum(_reduced_bytes(unit, layout) for unit in layout.units)
    shards, replicas, tp = choice.shards, choice.replicas, cluster.tp
    among_shards = (gathered + reduced) / tp * (shards - 1) / shards
    among_replicas = 2 * reduced / tp / shards * (replicas - 1) / replicas

    # Each ring that spans nodes leaves a node once.
    between_nodes = 0.0
    if shards * tp > cluster.per_node:
        between_nodes += among_shards * min(tp, cluster.per_node)
    if cluster.nodes > 1:
        between_nodes += among_replicas * min(shards * tp, cluster.per_node)

    traffic = among_shards + among_replicas
    flops = _layer_flops(run) / tp if choice.checkpointing else 0
    seconds = traffic / _GPU_LINK + between_nodes / _NODE_LINK + flops / _FLOPS
    host = 0.0
    if choice.offload:
        host = (gathered + reduced) / tp / shards
        trained = sum(each.numel for each in layout.parameters.values() if each.trainable)
        seconds += host / _HOST_LINK + trained / tp / shards / _UPDATES_ON_THE_HOST
    sizes = map(round, (traffic, between_nodes, host, flops))
    return Cost(*sizes, seconds=float(f"{seconds:.6g}"))  # type: ignore[misc]


def peak_of(choice: Choice, base: DryRun, tp: int, scales: Mapping[Part, float] = {}) -> int:
    """`scales` multiply parts of the base's memory, to ask what a further change would give."""
    assert base.memory is not None
    assert base.layout is not None
    sharded = 0 if choice.offload else choice.replicas
    kept = {} if choice.reshard else dict(_kept_gathered(base.layout))

    def total(moment: Moment) -> float:
        nbytes = 0.0
        for part, size in moment.parts.items():
            nbytes += size * scales.get(part, 1) * (sharded if part in SHARDED_PARTS else 1)
        if moment.phase in ("forward", "backward"):
            nbytes += kept.get(moment.module or "", 0) / tp
        return nbytes

    return round(max(map(total, base.memory.timeline)))


def _kept_gathered(layout: Layout) -> Iterator[tuple[str, int]]:
    """For each module, the units before it, which without resharding are whole while it runs."""
    sizes = {unit.modules[0]: _gathered_bytes(unit, layout) for unit in _resharded(layout)}
    done, running = 0, None
    for path in layout.modules:
        if running is not None and not is_within(path, running):
            done, running = done + sizes[running], None
        if path in sizes and running is None:
            running = path
        yield path, done
    yield "", sum(sizes.values())  # The loss is computed in the root, after all the layers.


def _resharded(layout: Layout) -> list[Unit]:
    units = (unit for unit in layout.units if unit.settings.strategy == "FULL_SHARD")
    return [unit for unit in units if unit.modules != ("",)]


def _gathered_bytes(unit: Unit, layout: Layout) -> int:
    parameters = (layout.parameters[name] for name in unit.parameters)
    dtype = unit.settings.param_dtype
    return sum(each.numel * _itemsize(dtype or each.dtype) for each in parameters)


def _reduced_bytes(unit: Unit, layout: Layout) -> int:
    parameters = (layout.parameters[name] for name in unit.parameters)
    dtype = unit.settings.reduce_dtype
    return sum(each.numel * _itemsize(dtype or each.dtype) for each in parameters if each.trainable)


def _itemsize(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def _layer_flops(run: DryRun) -> float:
    """Of one forward pass through the repeated layers: two for each parameter and token."""
    assert run.layout is not None
    layers, parameters = run.layout.layers, run.layout.parameters.values()
    in_layers = sum(each.numel for each in parameters if is_within(each.name, *layers))
    is_image = len(run.largest_input) > 2
    return 2 * in_layers * math.prod(run.largest_input) / (_PIXELS_IN_A_PATCH if is_image else 1)
