"""The plan is what FSDP really builds and sends."""

import json
import time
from dataclasses import replace

import pytest
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fixtures import plans
from fixtures.plans import EMBEDDING, LAYER, Layer, per_layer, root_only, shard_layers
from shardcheck import BadInput, device, make_plan, verify
from shardcheck.data.plan import ROOT, Traffic

slow = pytest.mark.slow


def fsdp1(*classes):
    policy = ModuleWrapPolicy(classes)
    return replace(
        per_layer,
        wrap=lambda model: FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=device()
        ),
    )


def tree(plan):
    return [(each.depth, each.name, each.count, each.parameters) for each in plan.units]


@pytest.fixture(scope="module")
def layered():
    return make_plan(per_layer)


def test_repeated_layers_are_folded_under_the_root(layered):
    assert (layered.verdict, layered.findings) == ("pass", ())
    assert tree(layered.plan) == [(0, ROOT, 1, EMBEDDING), (1, "layers.*", 4, LAYER)]
    assert layered.plan.tied == ("embedding.weight = head.weight",)
    assert "└─ layers.*" in str(layered)


def test_layers_are_gathered_twice_and_the_root_once(layered):
    assert layered.plan.collectives == {
        "all-gather": Traffic(9, 4 * (EMBEDDING + 8 * LAYER)),
        "reduce-scatter": Traffic(5, 4 * (EMBEDDING + 4 * LAYER)),
    }


def test_each_candidate_class_has_the_largest_unit_that_it_would_give(layered):
    found = {each.kind: each for each in layered.plan.candidates}
    assert layered.plan.candidates[0] is found["Layer"]
    assert (found["Layer"].units, found["Layer"].largest) == (5, EMBEDDING)
    assert (found["Sequential"].units, found["Sequential"].largest) == (2, 4 * LAYER)
    assert [kind for kind, each in found.items() if each.in_use] == ["Layer"]
    assert {kind for kind, each in found.items() if each.splits_tie} == {"Embedding", "Linear"}


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [(per_layer, 2), pytest.param(fsdp1(Layer), 3, marks=slow)],
    ids=["fsdp2", "fsdp1-uneven"],
)
def test_a_dry_run_gives_the_plan_of_real_ranks(scenario, ranks):
    dry, real = (run(scenario, world_size=ranks).plan for run in (make_plan, verify))
    assert (tree(dry), dry.collectives) == (tree(real), real.collectives)


def test_frozen_ignored_and_loose_parameters_are_listed():
    def wrap(model):
        for layer in model.layers:
            layer.up.bias.requires_grad_(False)
        model.layers[0].down.bias.requires_grad_(False)
        for layer in model.layers:
            fully_shard(layer, ignored_params={layer.up.bias})

    report = make_plan(replace(per_layer, wrap=wrap), world_size=512)
    assert report.plan.frozen == ("layers.0.down.bias", "layers.*.up.bias")
    assert report.plan.ignored == ("layers.*.up.bias",)
    assert report.plan.outside == ("embedding.weight",)
    [warning] = report.findings
    assert (warning.cause, warning.parameters) == ("unsynced-parameter", ("embedding.weight",))


@pytest.mark.parametrize(
    ("scenario", "verdict", "cause"),
    [
        (root_only, "pass", "single-unit"),
        (replace(per_layer, wrap=lambda model: model), "fail", "not-sharded"),
        (fsdp1(Layer, nn.Embedding), "fail", "broken-tie"),
    ],
    ids=["root-only", "no-fsdp", "split-tie"],
)
def test_faults_that_show_in_the_plan_are_named(scenario, verdict, cause):
    report = make_plan(scenario)
    assert (report.verdict, report.causes) == (verdict, [cause])


def test_a_crash_is_reported_at_the_users_line_with_the_plan_so_far():
    report = make_plan(replace(per_layer, loss=lambda model, tokens: model.forward(tokens).sum()))
    [crash] = report.findings
    assert (crash.check, report.plan.unit_count, report.plan.collectives) == ("completes", 5, None)
    assert crash.location.file.endswith("plans.py")
    assert "DTensor" in crash.message


def test_a_dry_run_that_never_ends_is_inconclusive():
    report = make_plan(replace(per_layer, wrap=lambda model: time.sleep(60)), timeout=0.2)
    assert report.verdict == "inconclusive"
    assert "timeout" in report.doubts[0]


def test_ranks_beyond_any_cluster_are_refused():
    with pytest.raises(BadInput, match="at most"):
        make_plan(per_layer, world_size=10**9)


@pytest.mark.parametrize(
    ("threshold", "units"), [pytest.param(10**6, 227, marks=slow), (10**8, 36)]
)
def test_size_thresholds_act_on_the_real_7b_model(cli, tmp_path, threshold, units):
    policy = ("--model", "llama", "--fsdp", 1, "--min-params", threshold)
    assert cli("plan", *policy, "-n", 64, "--json", tmp_path / "plan.json").exit_code == 0
    report = json.loads((tmp_path / "plan.json").read_text())
    assert (report["fsdp"]["units"], report["plan"]["parameters"]) == (units, 6_738_415_616)


def test_plan_and_verify_hold_the_same_baseline(cli, tmp_path):
    gate = ("--baseline", tmp_path / "plan.json")
    assert cli("plan", f"{plans.__file__}:per_layer", *gate, "--update").exit_code == 0
    assert cli("verify", f"{plans.__file__}:per_layer", *gate).exit_code == 0
    result = cli("plan", f"{plans.__file__}:root_only", *gate)
    assert result.exit_code == 1
    assert "layers.*: 4 units became part of the root" in result.stdout
    assert "all-gathers per step 9 to 1" in result.stdout


def test_a_setting_of_the_root_alone_changes_the_plan(layered):
    resharding = replace(per_layer, wrap=lambda m: shard_layers(m, reshard_after_forward=True))
    roots = [report.plan.units[0].strategy for report in (layered, make_plan(resharding))]
    assert roots == ["FSDP2 SHARD_GRAD_OP", "FSDP2 FULL_SHARD"]


@slow
@pytest.mark.parametrize("config", ["fsdp1-hybrid.yaml", "fsdp2.yaml", "trainer.json"])
def test_a_config_is_planned_through_accelerate_and_trainer(cli, config):
    result = cli("plan", "--model", "llama", "--config", f"fixtures/configs/{config}", "-n", 16)
    assert result.exit_code == 0
    assert "LlamaDecoderLayer     32     202.38M" in result.stdout
    assert "reduce-scatters" in result.stdout


def test_the_plan_shows_the_mesh():
    def wrap(model):
        mesh = init_device_mesh(device().type, (4, 2), mesh_dim_names=("dp", "tp"))
        for layer in model.layers:
            linear = next(each for each in layer.modules() if isinstance(each, nn.Linear))
            parallelize_module(linear, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
            fully_shard(layer, mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    report = make_plan(replace(per_layer, wrap=wrap), world_size=8)

    assert report.ok, str(report)
    assert "FSDP2 x TP, 5 units, mesh dp=4 x tp=2, 8 ranks" in str(report)
    shown = {"kinds": ["FSDP2", "TP"], "mesh": {"dp": 4, "tp": 2}}
    assert report.to_dict()["parallelism"] == report.to_dict()["plan"]["parallelism"] == shown
