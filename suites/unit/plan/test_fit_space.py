"""The set-ups that `fit` considers, and what it takes them to cost."""

import pytest

from shardcheck.data.fit import Choice
from shardcheck.data.layout import Layout, Parameter, Unit, UnitSettings
from shardcheck.plan.fit.estimates import cost_of
from shardcheck.plan.fit.space import Cluster, choices
from shardcheck.plan.rank import DryRun

SIZE = 2**30
"""The model's bytes in bf16."""


def run_of(trainable=True):
    settings = UnitSettings(2, "FULL_SHARD", 16, 1, "bfloat16", "bfloat16", offload=False)
    name = "layers.0.linear.weight"
    weight = Parameter(name, (), (SIZE // 2,), "float32", trainable, "layers.0", ignored=False)
    unit = Unit(("layers.0",), "Layer", (name,), weight.numel, settings)
    modules = {"": "Model", "layers": "ModuleList", "layers.0": "Layer"}
    return DryRun(Layout((unit,), {name: weight}, modules), largest_input=(2, 100))


def cost(reshard=True, replicas=1, checkpointing=False, trainable=True):
    choice = Choice(2, ("Layer",), reshard, replicas, 16 // replicas, checkpointing, offload=False)
    return cost_of(choice, run_of(trainable), Cluster(16, 8))


@pytest.mark.parametrize(
    ("cluster", "version", "shards"),
    [
        (Cluster.of(8, None), 2, {2, 4, 8}),
        (Cluster.of(24, None), 2, {2, 4, 8, 24}),
        (Cluster.of(64, None), 1, {8, 64}),
        (Cluster.of(32, None, tp=4), 2, {2, 4, 8}),
        (Cluster.of(16, None, cp=4), 2, {8, 16}),
        (Cluster.of(1, None), 2, {1}),
    ],
)
def test_a_hybrid_group_never_takes_part_of_a_second_node(cluster, version, shards):
    found = list(choices(cluster, version, [("Layer",)], may_offload=False))
    assert {each.shards for each in found} == shards
    assert {each.shards * each.replicas * cluster.tp for each in found} == {cluster.ranks}


def test_resharding_gathers_again_and_frozen_weights_are_not_reduced():
    passes = [each.traffic_bytes / (SIZE * 15 / 16) for each in (cost(), cost(reshard=False))]
    assert passes == [3, 2]
    assert cost(trainable=False).traffic_bytes == cost(reshard=False).traffic_bytes


def test_with_a_replica_on_each_node_only_gradients_leave_it():
    assert cost(replicas=2).between_nodes_bytes == SIZE
    assert cost(replicas=2).seconds < cost().seconds


def test_checkpointing_costs_a_forward_pass():
    assert (cost().recomputed_flops, cost(checkpointing=True).recomputed_flops) == (0, 200 * SIZE)
