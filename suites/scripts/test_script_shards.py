"""The reference does not copy what a script does to its shards, and says what it cannot compare."""

import pytest

from fixtures.scripts import check, set_ups
from fixtures.scripts.catalogue import SHARD_FAULTS

slow = pytest.mark.slow

FAULTS = set_ups("shard_faults.py", {"loads_into_a_copy", "wrong_update_in_a_warm_up"})
# The check that is skipped, the verdict, and words of the reason.
GAPS = {
    "adds_noise_to_gradients": ("gradients-match", "pass", "random numbers go into it at"),
    "adds_noise_from_numpy": ("gradients-match", "pass", "random numbers go into it at"),
    "sums_shards_and_a_whole_tensor": ("updates-match", "inconclusive", "sharded and unsharded"),
    "adds_noise_to_weights": ("updates-match", "pass", "random numbers go into it at"),
    "rounds_its_state_at_random": ("updates-match", "pass", "random numbers go into it at"),
    "takes_tiny_steps": ("updates-match", "pass", "too small to be told from rounding"),
    "rests_at_first": ("updates-match", "inconclusive", "learning rate of 0"),
    "sizes_a_gather_by_its_shard": ("updates-match", "inconclusive", "passes its shards between"),
    "zeroes_a_row_of_a_shard": ("updates-match", "inconclusive", "their position in a shard"),
}
HABITS = set_ups("shard_habits.py", {"adds_noise_to_gradients", "sums_asynchronously"})


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_treatment_of_shards_is_caught(fault):
    report = check("shard_faults.py", fault)

    assert SHARD_FAULTS[fault].is_named(report), str(report)


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_its_fixed_twin_passes_every_check(fault):
    report = check("shard_faults.py", fault, "--fixed", strict=True)

    assert report.ok, str(report)
    assert report.checks["gradients-match"] == report.checks["updates-match"] == "pass"


@pytest.mark.parametrize("name", [each for each in HABITS if each.values[0] not in GAPS])
def test_correct_code_on_shards_passes(name):
    report = check("shard_habits.py", name, strict=True)

    assert report.ok, str(report)
    assert report.checks["gradients-match"] == report.checks["updates-match"] == "pass"


@pytest.mark.parametrize("name", [each for each in HABITS if each.values[0] in GAPS])
def test_what_cannot_be_compared_is_skipped_with_the_reason(name):
    skipped, verdict, reason = GAPS[name]
    report = check("shard_habits.py", name)

    assert report.verdict == verdict, str(report)
    assert report.checks[skipped] == "skipped"
    assert reason in " ".join((*report.notes, *report.doubts))


@slow
@pytest.mark.parametrize(
    "name", ["sums_each_flat_parameter", "renormalises_before_and_after_steps"]
)
def test_sums_over_three_uneven_shards_pass(name):
    report = check("shard_habits.py", name, world_size=3, strict=True)

    assert report.ok, str(report)
