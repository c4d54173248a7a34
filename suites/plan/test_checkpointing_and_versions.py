"""Checkpointing in a plan, the names that `run` and `plan` share, and baselines of version 1."""

import json
from dataclasses import replace

import pytest

from fixtures.plans import LAYERED, group, per_layer, report_of
from shardcheck import make_plan, predict_memory, script_target, verify_script
from shardcheck.data.plan import ROOT
from shardcheck.plan.gate import Gate

PLAIN, CHECKPOINTED = (replace(LAYERED, checkpointed=each) for each in ((), ("model.layers.*",)))
SCRIPT = """\
import sys, torch
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

torch.distributed.init_process_group()
torch.manual_seed(0)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))
        self.head = torch.nn.Linear(8, 1)

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x)

model = Model()
for layer in model.layers:
    fully_shard(layer)
fully_shard(model, reshard_after_forward=eval(sys.argv[1]))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.randn(4, 8) + torch.distributed.get_rank()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def changes(path, plan):
    return [change.text for change in Gate(path).apply(report_of(plan)).plan_changes]


def recorded(path, plan, version=2):
    Gate(path, update=True).apply(report_of(plan))
    if version == 1:
        document = json.loads(path.read_text()) | {"version": 1}
        del document["checkpointed"]
        path.write_text(json.dumps(document))
    return path


def with_root(strategy):
    root = group(ROOT, parameters=190, strategy=f"FSDP2 {strategy}")
    return replace(PLAIN, units=(root, replace(LAYERED.units[1], depth=1)))


def test_a_reviewer_sees_checkpointing_removed_or_added(tmp_path):
    path = tmp_path / "plan.json"
    assert changes(recorded(path, CHECKPOINTED), PLAIN) == [
        "no longer checkpointed: model.layers.*"
    ]
    assert changes(recorded(path, PLAIN), CHECKPOINTED) == ["now checkpointed: model.layers.*"]


def test_version_1_says_nothing_of_checkpointing_until_it_is_updated(tmp_path):
    path = recorded(tmp_path / "plan.json", PLAIN, version=1)
    assert changes(path, CHECKPOINTED) == changes(path, PLAIN) == []
    assert changes(recorded(path, CHECKPOINTED), PLAIN)


def test_version_1_may_have_runs_name_for_the_root_and_for_no_other_unit(tmp_path):
    old = recorded(tmp_path / "old.json", with_root("FULL_SHARD"), version=1)
    new = recorded(tmp_path / "new.json", with_root("FULL_SHARD"))
    today = with_root("SHARD_GRAD_OP")
    root, layers = today.units
    no_resharding = replace(today, units=(root, replace(layers, strategy=root.strategy)))

    assert changes(old, today) == changes(old, with_root("FULL_SHARD")) == []
    assert changes(new, today) == ["the root: strategy FSDP2 FULL_SHARD -> FSDP2 SHARD_GRAD_OP"]
    assert [text.partition(":")[0] for text in changes(old, no_resharding)] == ["model.layers.*"]


def test_a_checkpoint_around_a_layers_forward_is_the_layers():
    assert predict_memory(per_layer, checkpointing=True).plan.checkpointed == ("layers.*",)


@pytest.mark.parametrize(
    ("reshard", "strategy"),
    [("None", "SHARD_GRAD_OP"), pytest.param("True", "FULL_SHARD", marks=pytest.mark.slow)],
)
def test_run_and_plan_give_a_script_the_same_plan(tmp_path, reshard, strategy):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    real = verify_script(script, [reshard], steps=3, device="cpu").plan

    assert real == make_plan(script_target(script, [reshard])).plan
    assert (real.units[0].strategy, real.checkpointed) == (f"FSDP2 {strategy}", ("layers.*",))
