"""A run in which nothing failed passes only if it was really compared."""

import pytest

from fixtures.traces import BIAS_1, HEAD, NAMES, WEIGHT_1, Case
from shardcheck.judge.verdict import needs_control

COMPARISONS = ("loss-curve", "gradients-match", "updates-match")


def doubt(case):
    report = case.report()
    assert (report.verdict, report.exact) == ("inconclusive", False), str(report)
    (reason,) = report.doubts
    return reason


def comparisons(case):
    return {case.report().checks[check] for check in COMPARISONS}


@pytest.mark.parametrize("script", [False, True])
def test_a_run_with_no_step_does_not_pass(script):
    case = Case(steps=0, script=script)
    assert "before any optimizer step" in doubt(case)
    assert comparisons(case) == {"skipped"}


def test_a_run_that_was_never_compared_does_not_pass():
    case = Case()
    case.compares_until(0)
    assert doubt(case) == "Step 1 was not compared with the reference."
    assert comparisons(case) == {"skipped"}


def test_comparisons_of_no_parameter_do_not_pass():
    case = Case()
    case.compares_only(0)
    assert doubt(case) == "Step 1 was not compared with the reference."
    assert comparisons(case) == {"skipped"}


def test_a_run_whose_last_step_was_not_compared_does_not_pass():
    case = Case()
    case.compares_until(2)
    assert doubt(case) == "Step 3 was not compared with the reference."


def test_a_run_with_one_parameter_that_was_not_compared_does_not_pass():
    case = Case()
    case.compares_only(len(NAMES) - 1)
    assert doubt(case) == "Only 5 of 6 parameters have a match in the reference."


@pytest.mark.parametrize(("rank", "named"), [(None, "ranks 0 and 1"), (1, "rank 1")])
def test_a_run_whose_ranks_were_only_stopped_does_not_pass(rank, named):
    case = Case()
    case.fsdp.ends("stopped", rank)
    assert doubt(case) == f"The FSDP run did not finish on {named}. Run the check again."


def test_a_run_whose_every_step_was_skipped_does_not_pass():
    case = Case()
    case.fsdp.change(skipped=True)
    assert "skipped all 3 steps" in doubt(case)
    assert comparisons(case) == {"skipped"}


def test_a_script_that_only_calls_backward_does_not_pass():
    case = Case(script=True)
    for run in case.runs:
        run.no_optimizer()
        run.no_update(*NAMES)
    assert "before any optimizer step" in doubt(case)
    checks = case.report().checks
    assert (checks["weights-change"], checks["updates-match"]) == ("skipped", "skipped")


def test_a_script_may_update_its_weights_by_hand():
    case = Case(script=True)
    for run in case.runs:
        run.no_optimizer()
    assert case.is_clean()


def static_at(*rates, below_base=False):
    case = Case(steps=len(rates))
    case.fsdp.rates(*rates, below_base=below_base)
    for run in case.runs:
        run.no_update(*NAMES)
    return case


@pytest.mark.parametrize(
    "case",
    [static_at(0), static_at(0, 0), static_at(1e-12, 2e-12), static_at(1e-12, below_base=True)],
)
def test_steps_that_move_nothing_before_the_rate_has_risen_do_not_pass(case):
    assert "learning rate of 0" in doubt(case)
    assert case.report().checks["weights-change"] == "skipped"


def test_steps_that_move_nothing_at_the_full_rate_are_a_static_model():
    assert static_at(1e-12, 1e-12).finding().check == "weights-change"


@pytest.mark.parametrize("which", [0, 1], ids=["fsdp", "reference"])
def test_differences_from_a_reference_that_cannot_follow_prove_nothing(which):
    case = Case()
    case.runs[which].unmirrored("it uses tensor parallelism")
    case.differs("backward", 1, HEAD)
    assert case.report().ok
    case.has_no_tape()
    assert doubt(case).startswith("There is no reference to compare with: it uses tensor")
    assert comparisons(case) == {"skipped"}


def test_a_crash_of_the_reference_alone_is_no_fault_of_fsdp():
    case = Case()
    case.reference.stops_after(1)
    case.reference.raises("ValueError: no shard")
    case.compares_until(1)
    assert doubt(case) == (
        "The reference run, without FSDP, failed. Rank 0 raised ValueError at train.py:30: no shard"
    )


def test_a_script_that_crashes_alike_without_fsdp_is_no_fault_of_fsdp():
    case = Case(script=True)
    case.crashes(1, "KeyError: on rank 0")
    case.reference.raises("KeyError: on rank 1", rank=1)
    # The reference of a model that has run still casts as FSDP does, so it is not "without FSDP".
    assert "fails before its first step, also when FSDP shards nothing" in doubt(case)
    assert case.report().traceback.endswith("KeyError: on rank 0")
    assert case.report().checks["completes"] == "skipped"


@pytest.mark.parametrize(
    ("script", "step", "error", "file"),
    [
        pytest.param(False, 1, "KeyError: a", "train.py", id="a scenario"),
        pytest.param(True, 2, "KeyError: a", "train.py", id="after a step"),
        pytest.param(True, 1, "ValueError: a", "train.py", id="another error"),
        pytest.param(True, 1, "KeyError: a", "torch/distributed/fsdp/wrap.py", id="inside FSDP"),
    ],
)
def test_any_other_crash_of_both_runs_fails(script, step, error, file):
    case = Case(script=script)
    case.crashes(step, error, file=file)
    case.reference.raises("KeyError: a")
    assert (case.report().verdict, case.finding().check) == ("fail", "completes")


def test_runs_that_part_on_different_inputs_prove_nothing():
    case = Case()
    case.reference.change(2, rank=1, inputs=7)
    case.differs("backward", 2, HEAD)
    assert "different inputs at step 2" in doubt(case)


def test_different_inputs_do_not_excuse_an_earlier_difference():
    case = Case()
    case.reference.change(2, rank=1, inputs=7)
    case.differs("backward", 1, HEAD)
    assert (case.report().verdict, case.report().doubts) == ("fail", ())


def test_a_difference_in_a_program_that_is_not_repeatable_proves_nothing():
    case = Case()
    case.differs("backward", 1, HEAD)
    case.control().differs("backward", 1, HEAD)
    assert "not repeatable" in doubt(case)


def test_a_difference_in_a_repeatable_program_fails():
    case = Case()
    case.differs("backward", 1, HEAD)
    case.control()
    assert (case.report().verdict, case.report().doubts) == ("fail", ())


def test_only_a_difference_without_a_cause_calls_for_a_control_run():
    unexplained, explained, crashed = Case(), Case(), Case()
    unexplained.differs("backward", 1, HEAD)
    explained.differs("backward", 1, WEIGHT_1, BIAS_1, ratio=0.5)
    crashed.crashes(2)
    cases = (unexplained, explained, crashed, Case())
    assert [needs_control(case.report()) for case in cases] == [True, False, False, False]


def test_a_reference_that_comes_to_another_point_does_not_pass():
    case = Case()
    case.reference.out_of_step()
    assert "another path" in doubt(case)


def test_a_reference_that_takes_fewer_steps_does_not_pass():
    case = Case()
    case.reference.stops_after(2)
    assert "another path" in doubt(case)


def test_a_joined_batch_that_was_not_compared_does_not_pass():
    case = Case()
    case.joined().compares_until(0)
    assert "joined batch could not be compared" in doubt(case)


def test_a_restored_run_with_no_step_does_not_pass():
    case = Case()
    _, restored = case.resumed(after=1)
    restored.stops_after(0)
    assert doubt(case) == "The restored run took no step."


def test_a_saved_run_that_had_already_left_the_unbroken_one_does_not_pass():
    case = Case()
    saved, _ = case.resumed(after=1)
    saved.shifts(HEAD, 0.1, step=1)
    assert "had already left the unbroken one" in doubt(case)


def test_a_fault_fails_in_spite_of_a_doubt():
    case = Case()
    case.compares_until(0)
    case.fsdp.holds(HEAD, [1.0, 2.0], since=1)
    assert (case.report().verdict, len(case.report().doubts)) == ("fail", 1)
