"""The tape finds what both runs share, and gives a verdict where there is no reference."""

import pytest

from fixtures.scripts import check, set_ups
from fixtures.scripts.catalogue import GRADIENT_FAULTS

FAULTS = set_ups(
    "gradient_faults.py",
    {"adds_a_bias_on_every_rank", "divides_by_ranks_again", "clips_each_stage_apart"},
)
HABITS = set_ups("gradient_habits.py", {"reverses_one_use_of_a_tensor", "writes_into_slices"})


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
