"""Rates, the clearing of gradients, and the clips and overflows that have yet to happen."""

import pytest

from fixtures.scripts import check, set_ups
from fixtures.scripts.catalogue import SCHEDULE_FAULTS

FAULTS = set_ups("schedule_faults.py", {"clips_flat_shards_by_hand"})


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named(fault):
    report = check("schedule_faults.py", fault, fsdp_optional=True)

    assert SCHEDULE_FAULTS[fault].is_named(report), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_its_fixed_twin_passes(fault):
    report = check("schedule_faults.py", fault, "--fixed", fsdp_optional=True, strict=True)

    assert report.ok, str(report)
    assert report.checks["schedule"] == "pass"


@pytest.mark.parametrize("name", set_ups("schedule_habits.py", {"counts_inside_its_schedule"}))
def test_a_correct_look_alike_gets_no_warning(name):
    report = check("schedule_habits.py", name, fsdp_optional=True, strict=True)

    assert report.ok, str(report)
    assert report.checks["schedule"] == "pass"
