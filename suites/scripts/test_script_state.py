"""Copies of the weights, tensors outside the model, and buffers that change."""

import pytest

from fixtures.scripts import check, set_ups
from fixtures.scripts.catalogue import STATE_FAULTS

FAULTS = set_ups("state_faults.py", {"average_skips_flat_shards", "codes_from_each_ranks_batch"})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_such_state_gives_one_finding(fault):
    report = check("state_faults.py", fault)

    assert STATE_FAULTS[fault].is_named(report), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_its_fixed_twin_passes_without_a_warning(fault):
    report = check("state_faults.py", fault, "--fixed", strict=True)

    assert report.ok, str(report)


@pytest.mark.parametrize("name", set_ups("state_habits.py", {"keeps_statistics_and_caches"}))
def test_correct_state_raises_no_alarm(name):
    ranks = 4 if name == "averages_under_hsdp" else 2
    is_ddp = name == "leaves_its_codes_to_ddp"
    report = check("state_habits.py", name, world_size=ranks, fsdp_optional=is_ddp, strict=True)

    assert report.ok, str(report)
