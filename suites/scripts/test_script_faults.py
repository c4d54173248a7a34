"""Each fault of the catalogue is caught in a plain script, and correct scripts pass."""

import pytest

from fixtures.scripts import check, set_ups

FAULTS = set_ups("faults.py", {"dropped_optimizer_state", "uneven_token_mean"})
CAUSES = {
    "dropped_optimizer_state": "resume-differs",
    "fresh_optimizer_read": "resume-differs",
    "ignored_parameter": "unsynced-parameter",
    "norms_added_up": "gradient-scale",
    "stale_flat_optimizer": "stale-optimizer",
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_with_its_cause_alone(fault):
    report = check("faults.py", fault)

    assert [finding.cause for finding in report.findings] == [
        CAUSES.get(fault, fault.replace("_", "-"))
    ], str(report)
    assert report.verdict == ("pass" if fault == "single_unit" else "fail")


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_its_fixed_twin_passes_without_a_warning(fault):
    report = check("faults.py", fault, "--fixed", strict=True)

    assert report.ok, str(report)


@pytest.mark.parametrize("name", set_ups("correct.py", set()))
def test_a_correct_set_up_passes(name):
    report = check("correct.py", name)

    assert report.ok, str(report)
    unused = [("spare.weight", "spare.bias")] if name == "never_called" else []
    assert [finding.parameters for finding in report.findings] == unused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "flat_parameters"])
def test_three_ranks_pass_with_sizes_that_do_not_divide(name):
    report = check("correct.py", name, world_size=3, strict=True)

    assert report.ok, str(report)


@pytest.mark.parametrize(
    "name",
    set_ups(
        "habits.py",
        {"compiles_in_place", "loads_into_a_meta_model", "makes_up_data_after_initialising"},
    ),
)
def test_what_people_do_around_a_loop_raises_no_alarm(name):
    report = check("habits.py", name)

    assert report.ok, str(report)
    # Each rank's mean over its own tokens is usual, and does weigh them unequally.
    warnings = ["uneven-token-mean"] if name == "pads_its_batches" else []
    assert [finding.cause for finding in report.findings] == warnings, str(report)
    assert report.steps == 4
