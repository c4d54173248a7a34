"""The `data` check warns of what the ranks train on twice or never, and of nothing ordinary."""

import pytest

from fixtures.scripts import check, set_ups
from fixtures.scripts.catalogue import DATA_FAULTS

FAULTS = set_ups("data_faults.py", {"seeds_each_ranks_sampler", "draws_the_same_timesteps"})
HABITS = set_ups("data_habits.py", {"reads_an_open_file"})
# These train on no loader, or on one whose indices mean nothing.
UNSEEN = {
    "reads_an_open_file",
    "evaluates_everything_on_each_rank",
    "has_equal_offsets_into_each_ranks_data",
    "picks_a_sample_whatever_the_index",
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_data_is_the_only_finding(fault):
    report = check("data_faults.py", fault)

    assert DATA_FAULTS[fault].is_named(report), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_its_fixed_twin_has_no_finding(fault):
    report = check("data_faults.py", fault, "--fixed", strict=True)

    assert (report.verdict, report.checks["data"]) == ("pass", "pass"), str(report)


@pytest.mark.parametrize("name", HABITS)
def test_a_correct_look_alike_has_no_finding(name):
    report = check("data_habits.py", name, strict=True, fsdp_optional=True)

    assert report.ok, str(report)
    assert report.checks["data"] == ("skipped" if name in UNSEEN else "pass")
