"""Faults that have no cause: each check fails by itself, says where, and does not guess."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from fixtures.models import Decoder, counting, next_token_loss
from fixtures.sharding import Kit, adamw, training_step
from shardcheck import verify

FSDP1, FSDP2 = Kit(version=1), Kit(version=2)


def failure(scenario, check, steps=2, **options):
    report = verify(scenario, steps=steps, **options)
    (finding,) = report.findings
    assert (report.verdict, report.checks[check]) == ("fail", "fail"), str(report)
    assert (finding.check, finding.cause) == (check, None), str(report)
    return finding


def test_a_loss_that_reads_a_shard_leaves_the_curve():
    def loss(model, batch):
        size = sum(parameter.numel() for parameter in model.parameters())
        return next_token_loss(model, batch) + size / 1000

    assert failure(FSDP1.scenario(loss=loss), "loss-curve").step == 1


def test_an_unused_parameter_must_be_declared():
    def build():
        model = Decoder()
        model.spare = nn.Linear(2, 2, bias=False)
        return model

    assert failure(FSDP2.scenario(model=build), "gradients-arrive").parameters == ("spare.weight",)


@pytest.mark.slow
def test_gradients_that_are_never_synchronised_do_not_arrive():
    def wrap(model):
        FSDP2.shard(model).layers[0].set_requires_gradient_sync(False)
        return model

    finding = failure(FSDP2.scenario(wrap=wrap), "gradients-arrive")
    assert {name.rsplit(".", 2)[0] for name in finding.parameters} == {"layers.0"}


def test_a_model_that_is_static_in_both_runs_fails():
    failure(FSDP1.scenario(optimizer=lambda model: adamw(model, lr=1e-60)), "weights-change")


def test_a_loop_that_never_steps_its_optimizer_fails():
    scenario = FSDP1.scenario(step=lambda loop: loop.loss(loop.next_batch()).backward())
    failure(scenario, "weights-change")


@pytest.mark.slow
def test_a_late_error_in_one_gradient_is_placed_at_its_step():
    def step(loop):
        def centre():
            if loop.index == 2:
                loop.model.head.weight.grad.sub_(loop.model.head.weight.grad[:2].abs().mean())

        training_step(loop, centre)

    def setup(model):
        model = FSDP1.shard(model, [*model.layers, model.head])
        return model, adamw(model)

    finding = failure(FSDP1.scenario(setup=setup, step=step), "gradients-match", steps=4)
    assert (finding.parameters, finding.step) == (("head.weight",), 3)


@pytest.mark.slow
def test_an_optimizer_that_needs_whole_tensors_gives_other_updates():
    scenario = FSDP1.scenario(optimizer=lambda model: torch.optim.Adafactor(model.parameters()))
    assert failure(scenario, "updates-match").step == 1


def test_replicas_that_part_in_both_runs_do_not_agree():
    def step(loop):
        training_step(loop)
        weight = loop.model.norm.bias.data
        (weight.to_local() if isinstance(weight, DTensor) else weight).add_(dist.get_rank())

    report = verify(FSDP2.scenario(wrapping={"hybrid": True}, step=step), steps=1)
    (finding,) = (each for each in report.findings if each.severity == "error")
    assert (finding.check, finding.cause, finding.parameters) == (
        "ranks-agree",
        None,
        ("norm.bias",),
    )


def test_a_loss_that_overflows_in_both_runs_is_not_finite():
    scenario = FSDP1.scenario(loss=lambda model, batch: next_token_loss(model, batch) * torch.inf)
    assert failure(scenario, "finite").step == 1


def test_a_single_rank_passes_with_a_warning_that_strict_turns_into_a_failure():
    report = verify(FSDP2.scenario(), world_size=1, steps=1, strict=True)
    assert [(each.check, each.severity) for each in report.findings] == [("sharded", "warning")]
    assert (report.verdict, set(report.checks.values())) == ("fail", {"pass"})


def entropy():
    return int.from_bytes(os.urandom(4))


def noisy_loss(model, batch):
    return next_token_loss(model, batch) * (1 + entropy() / 2**32)


def loss_that_needs_fsdp(model, batch):
    assert model._handle is not None, "no flat parameter"
    return next_token_loss(model, batch)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"step": lambda loop: None}, "before any optimizer step"),
        ({"batch": lambda own: counting(own.manual_seed(entropy()))}, "different inputs"),
        ({"loss": noisy_loss}, "not repeatable"),
        ({"loss": loss_that_needs_fsdp}, "reference run, without FSDP, failed"),
    ],
    ids=["no-step", "other-inputs", "erratic", "reference-fails"],
)
def test_a_pass_is_not_given_without_a_comparison(changes, reason):
    report = verify(FSDP1.scenario(**changes), steps=1)
    assert (report.verdict, report.findings, report.exact) == ("inconclusive", (), False), str(
        report
    )
    assert reason in report.doubts[0]
    assert report.checks["updates-match"] == "skipped"
