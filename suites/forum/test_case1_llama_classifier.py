"""Forum case 1: a Llama sequence classifier under FSDP2."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fixtures.forum import llama_classifier as case
from shardcheck import assert_parity, verify

slow = pytest.mark.slow


def variant_b(dtype):
    return replace(case.variant_b, wrap=partial(case.shard, classifier=True, dtype=dtype))


@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=slow)])
def test_variant_b_equals_the_reference_exactly(dtype):
    report = assert_parity(variant_b(dtype), steps=3)
    assert (report.exact, report.findings) == (True, ())


@slow
@pytest.mark.parametrize("dtype", [pytest.param(None, marks=slow), torch.bfloat16])
def test_variant_b_passes_on_three_ranks(dtype):
    assert not assert_parity(variant_b(dtype), world_size=3, steps=3).findings


def test_variant_a_trains_a_head_of_its_own_on_each_rank():
    report = verify(case.variant_a, steps=4)
    (finding,) = report.findings
    assert (finding.check, finding.cause) == ("ranks-agree", "unsynced-parameter")
    assert (finding.parameters, finding.step, finding.rank) == (("llama.score.weight",), 1, 1)
    assert report.checks["sharded"] == "fail"
    assert report.fsdp_loss[-1] < report.fsdp_loss[0]


@pytest.mark.parametrize(
    ("scenario", "static", "causes"),
    [
        (case.optimizer_first_a, 20, {"stale-optimizer", "unsynced-parameter"}),
        (case.optimizer_first_b, 21, {"stale-optimizer"}),
    ],
    ids=["A", "B"],
)
def test_an_optimizer_built_first_leaves_the_sharded_parameters_static(scenario, static, causes):
    report = verify(scenario, steps=2)
    findings = {finding.cause: finding for finding in report.findings}
    assert set(findings) == causes
    assert len(findings["stale-optimizer"].parameters) == static
    assert (report.checks["gradients-arrive"], report.checks["weights-change"]) == ("pass", "fail")


@slow
@pytest.mark.parametrize(
    "scenario", [case.calling_forward, case.calling_inner_modules], ids=["forward", "inner"]
)
def test_going_round_the_classifier_crashes_on_its_head(scenario):
    (finding,) = verify(scenario).findings
    assert (finding.cause, finding.parameters) == ("bypassed-forward", ("llama.score.weight",))
    assert "mixed torch.Tensor and DTensor" in finding.traceback
    assert finding.location.file.endswith("llama_classifier.py")
