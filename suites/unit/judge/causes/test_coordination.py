"""The rules about collectives and resuming, each with a near twin that it must not name."""

import pytest

from fixtures.traces import FAULT_LINE, HEAD, NAMES, WEIGHT_0, Case

UPDATE = 0.25


def stopped_in_step_2(kind):
    case = Case()
    case.crashes(2)
    case.fsdp.ends(kind)
    case.fsdp.calls("all-gather", unit="the root")
    return case


@pytest.mark.parametrize(
    "other",
    [
        {"operation": "reduce-scatter", "unit": "layers.0"},
        {"operation": "all-gather", "unit": "layers.0", "numel": 32},
        {"operation": "all-gather", "unit": "layers.1"},
    ],
    ids=["operation", "size", "unit"],
)
def test_ranks_that_make_different_calls_are_named(other):
    case = stopped_in_step_2("stopped")
    case.fsdp.calls("all-gather", rank=0, unit="layers.0")
    case.fsdp.calls(rank=1, **other)
    found = case.finding()
    assert (found.cause, found.check, found.step) == ("collective-mismatch", "completes", 2)
    assert found.explanation[0] == "Rank 0: all-gather of 64 elements for layers.0 at train.py:30."
    assert ("layers.0" in found.parameters, found.location) == (True, FAULT_LINE)


def test_a_call_that_another_rank_never_makes_is_named_in_a_deadlock():
    case = stopped_in_step_2("deadlock")
    case.fsdp.calls("all-gather", rank=1)
    case.fsdp.ends("finished", rank=0)
    found = case.finding()
    assert (found.cause, found.rank) == ("collective-mismatch", 1)
    assert "Rank 0: finished without calling it." in found.explanation


def test_a_call_that_a_crashed_rank_never_makes_is_no_mismatch():
    case = stopped_in_step_2("stopped")
    case.fsdp.calls("all-gather", rank=1)
    case.fsdp.raises(rank=0)
    assert (case.finding().check, case.finding().cause) == ("completes", None)


def test_a_deadlock_in_saving_fails_the_resume_check():
    case = Case()
    saved, _ = case.resumed(after=1)
    saved.calls("all-gather", rank=0)
    saved.ends("deadlock")
    assert (case.finding().cause, case.finding().check) == ("collective-mismatch", "resume")


@pytest.mark.parametrize(
    ("version", "point", "uneven", "cause"),
    [
        (2, "backward", HEAD, "collective-mismatch"),
        (1, "backward", HEAD, None),
        (2, "step", HEAD, None),
        (2, "backward", WEIGHT_0, None),
    ],
)
def test_fsdp2_mixes_up_a_gradient_that_only_some_ranks_have(version, point, uneven, cause):
    case = Case(version=version)
    case.reference.reached(*NAMES, uneven=[uneven])
    case.differs(point, 1, HEAD)
    assert case.finding().cause == cause


def test_a_resumed_run_that_starts_right_and_then_leaves_has_lost_other_state():
    case = Case()
    _, restored = case.resumed(after=1)
    restored.shifts(HEAD, 1.1e-3 * UPDATE, step=2)
    found = case.finding()
    assert (found.cause, found.parameters, found.step) == ("resume-differs", (HEAD,), 3)
    assert "The weights are restored, but not all the state" in found.message


def test_a_resumed_run_may_differ_by_a_thousandth_of_an_update():
    case = Case()
    _, restored = case.resumed(after=1)
    restored.shifts(HEAD, 0.9e-3 * UPDATE, step=2)
    assert case.is_clean()


def test_a_weight_that_is_not_restored_is_named():
    case = Case()
    _, restored = case.resumed(after=1)
    restored.shifts(WEIGHT_0, 0.5, step=0)
    restored.shifts(HEAD, 0.5, step=1)
    assert (case.finding().cause, case.finding().parameters) == ("resume-differs", (WEIGHT_0,))


def test_the_checkpoint_is_not_blamed_if_the_runs_had_parted_before_it():
    case = Case()
    for run in case.resumed(after=1):
        run.shifts(HEAD, 0.5, step=1)
    assert case.report().causes == []


@pytest.mark.parametrize(
    ("was_restored", "words"), [(True, "lost on resuming"), (False, "before any backward")]
)
def test_an_optimizer_without_moments_on_every_rank_is_named(was_restored, words):
    case = Case(script=True)
    case.fsdp.blank_optimizer(was_restored=was_restored)
    found = case.finding()
    assert (found.cause, found.check, found.location) == ("resume-differs", "resume", FAULT_LINE)
    assert words in found.headline


def test_an_optimizer_without_moments_on_one_rank_is_fine():
    case = Case(script=True)
    case.fsdp.blank_optimizer(was_restored=True, rank=0)
    assert case.is_clean()
