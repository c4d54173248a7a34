"""The tape finds what both runs share, and gives a verdict where there is no reference."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fixtures.scripts import check, set_ups
from fixtures.scripts.catalogue import GRADIENT_FAULTS
from shardcheck import Scenario, verify
from shardcheck.report.html import to_html

FAULTS = set_ups(
    "gradient_faults.py",
    {"adds_a_bias_on_every_rank", "divides_by_ranks_again", "clips_each_stage_apart"},
)
HABITS = set_ups(
    "gradient_habits.py",
    {"reverses_one_use_of_a_tensor", "upcasts_flat_parameters", "writes_into_slices"},
)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_its_twin_passes(name):
    report = check("gradient_faults.py", name, fsdp_optional=True)
    assert GRADIENT_FAULTS[name].is_named(report), str(report)

    twin = check("gradient_faults.py", name, "--fixed", fsdp_optional=True, strict=True)
    assert (twin.verdict, twin.checks["true-gradient"]) == ("pass", "pass"), str(twin)


@pytest.mark.parametrize("name", HABITS)
def test_a_correct_habit_gets_the_tapes_own_pass(name):
    report = check("gradient_habits.py", name, fsdp_optional=True, strict=True)

    assert (report.verdict, report.checks["true-gradient"]) == ("pass", "pass"), str(report)
    assert report.taped_steps == 4


def test_without_the_flag_ddp_is_a_fault_beside_the_others():
    report = check("gradient_faults.py", "calls_the_module_inside_ddp", steps=2)

    assert sorted(report.causes) == ["not-sharded", "unsynced-parameter"]
    assert "--fsdp-optional" in str(report)
    assert 'class="units"' not in to_html([report])


def test_taping_changes_no_bit_of_the_run():
    """The reference is not taped, so being equal to it shows that."""
    report = check("correct.py", "checkpointing_with_dropout")

    assert (report.exact, report.taped_steps) == (True, 4), str(report)


@pytest.mark.parametrize(
    ("wrap", "verdict"), [(fully_shard, "pass"), (DistributedDataParallel, "inconclusive")]
)
def test_a_tape_that_would_not_fit_is_skipped_and_says_so(wrap, verdict):
    def with_a_short_tape(model):
        from shardcheck.oracles.tape import recording

        recording._MOST_NODES = 3
        return wrap(model)

    scenario = Scenario(
        model=lambda: nn.Linear(8, 8),
        wrap=with_a_short_tape,
        batch=lambda generator: torch.randn(4, 8, generator=generator),
        loss=lambda model, x: (model(x) - x).square().mean(),
    )
    report = verify(scenario, steps=2, fsdp_optional=True)

    assert (report.verdict, report.checks["true-gradient"]) == (verdict, "skipped"), str(report)
    assert "one step has over 3 operators" in " ".join((*report.notes, *report.doubts))
