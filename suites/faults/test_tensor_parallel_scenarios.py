"""A scenario's tensor-parallel ranks get one batch, and its model is compared with its twin."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardcheck
from shardcheck import Scenario, verify


def scenario(activation, width):
    def wrap(model):
        kind = shardcheck.device().type
        mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
        fully_shard(model[1], mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    return Scenario(
        lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 8), activation, nn.Linear(width, 6)),
        wrap,
        lambda generator: torch.randn(5, 6, generator=generator),
        lambda model, batch: (model(batch) - batch).square().mean(),
        world_size=4,
        steps=2,
    )


@pytest.mark.slow
def test_a_group_shares_its_batches_and_its_dropout_masks():
    report = verify(scenario(nn.Tanh(), 8))

    assert report.checks["forward-matches"] == report.checks["ranks-agree"] == "pass", str(report)
    assert (report.verdict, report.findings) == ("pass", ())


@pytest.mark.slow
def test_a_fused_gate_is_caught():
    assert verify(scenario(nn.GLU(), 4)).causes == ["fused-layer-split"]
