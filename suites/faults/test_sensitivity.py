"""Small errors are caught, and long correct runs are not mistaken for them."""

from dataclasses import replace

import pytest
import torch

from fixtures.faults.gradients import scaled
from fixtures.models import next_token_loss
from fixtures.sharding import Kit
from shardcheck import verify

slow = pytest.mark.slow

# What docs/how-it-works.md allows in fp32, relative to a gradient or a loss, and to an update.
KERNEL_NOISE, UPDATE_NOISE = 1.5e-5, 6e-5


@slow
@pytest.mark.parametrize(
    ("version", "ranks", "dtype", "factor"),
    [
        (2, 3, None, 1.01),
        (1, 2, torch.bfloat16, 1.05),
        pytest.param(2, 2, None, 1.01, marks=slow),
        pytest.param(1, 2, None, 0.99, marks=slow),
        pytest.param(1, 3, None, 0.99, marks=slow),
        pytest.param(2, 2, torch.bfloat16, 0.95, marks=slow),
    ],
)
def test_a_small_error_in_one_units_gradient_is_caught(version, ranks, dtype, factor):
    report = verify(scaled(Kit(version=version), factor, dtype=dtype), world_size=ranks, steps=1)
    (finding,) = report.findings
    assert (report.verdict, finding.cause, finding.step) == ("fail", "gradient-scale", 1)
    assert all(name.startswith("layers.1.") for name in finding.parameters)


def off_by(tolerances):
    """With FSDP, the loss, the last block's gradient and the head's update are that far off."""

    def error(model, noise):
        is_sharded = model.head.weight.ndim == 1  # FSDP1 flattens it, and the reference does not.
        return tolerances * noise if is_sharded else 0.0

    def loss(model, batch):
        relative = error(model, KERNEL_NOISE)
        value = next_token_loss(model, batch)
        return value + relative * value.detach()

    def optimizer(model):
        class Descent(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    if weight.grad is not None:
                        excess = error(model, UPDATE_NOISE) if weight is model.head.weight else 0
                        weight.sub_(weight.grad, alpha=1 + excess)

        return Descent(model.parameters(), {})

    scenario = scaled(Kit(version=1), 1 + tolerances * KERNEL_NOISE)
    return replace(scenario, loss=loss, optimizer=optimizer, steps=1)


def test_errors_of_a_third_of_the_documented_tolerances_are_seen_and_pass():
    report = verify(off_by(1 / 3))
    assert (report.verdict, report.findings, report.exact) == ("pass", (), False), str(report)
    assert report.fsdp_loss != report.reference_loss
    for name in ("layers.1.out.weight", "head.weight"):
        assert 0.1 < report.differences[name][0] < 0.5, name


def test_errors_of_three_times_the_documented_tolerances_fail():
    report = verify(off_by(3))
    failed = {check for check, outcome in report.checks.items() if outcome == "fail"}
    assert failed == {"loss-curve", "gradients-match", "updates-match"}, str(report)
    for name in ("layers.1.out.weight", "head.weight"):
        assert 1 < report.differences[name][0] < 4, name


@slow
@pytest.mark.parametrize(("version", "dtype"), [(2, None), (1, None), (2, torch.bfloat16)])
def test_200_correct_steps_on_three_ranks_pass(version, dtype):
    scenario = Kit(version=version).scenario(wrapping={"dtype": dtype}, world_size=3, steps=200)
    report = verify(scenario)
    assert (report.verdict, report.findings, report.steps) == ("pass", (), 200), str(report)
    assert report.fsdp_loss[-1] < report.fsdp_loss[0] / 2
