"""A dry run and a real run find the same layers, and the same checkpointing."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from shardcheck import Scenario, make_plan, predict_memory, verify


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 256), nn.Linear(256, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, keys="012", flag=None, obeys=False):
        super().__init__()
        self.layers = nn.ModuleDict({key: Block() for key in keys})
        self.obeys = obeys
        if flag:
            setattr(self, flag, True)

    def forward(self, x):
        for layer in self.layers.values():
            is_on = self.obeys and self.training
            x = checkpoint(layer, x, use_reentrant=False) if is_on else layer(x)
        return x


def scenario(model):
    def wrap(model):
        for module in (*model.layers.values(), model):
            fully_shard(module)

    return Scenario(
        model,
        wrap,
        batch=lambda generator: torch.randn(512, 8, generator=generator),
        loss=lambda model, x: model(x).square().mean(),
        steps=2,
    )


@pytest.mark.parametrize("keys", ["012", "abc"])
def test_the_layers_of_a_module_dict_are_found_and_checkpointed(keys):
    setup = scenario(lambda: Net(keys))
    assert [each.kind for each in make_plan(setup).plan.candidates if each.is_layer] == ["Block"]
    plain, checkpointed = (predict_memory(setup, checkpointing=on).memory for on in (False, True))
    assert checkpointed.peak_bytes < 0.8 * plain.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "obeys", "training", "causes"),
    [
        ("use_checkpoint", True, False, ["checkpointing-inactive"]),
        ("use_checkpoint", True, True, []),
        ("checkpoint", False, False, []),
    ],
    ids=["in eval mode", "in train mode", "an unrelated attribute"],
)
def test_both_name_checkpointing_that_eval_mode_switches_off(flag, obeys, training, causes):
    setup = scenario(lambda: Net(flag=flag, obeys=obeys).train(training))
    assert verify(setup).causes == predict_memory(setup).causes == causes
