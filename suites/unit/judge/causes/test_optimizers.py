"""The rules about optimizers, each with a near twin that it must not name."""

import pytest

from fixtures.traces import BIAS_0, HEAD, NAMES, OPTIMIZER_LINE, WEIGHT_0, Case

ALL_BUT_THE_HEAD = NAMES[:-1]


@pytest.mark.parametrize(
    ("early", "words"), [(True, "before `fully_shard` at train.py:10"), (False, "been replaced")]
)
def test_an_optimizer_that_holds_the_old_tensors_is_named(early, words):
    case = Case()
    case.fsdp.optimizer([], orphans=len(NAMES), early=early)
    case.fsdp.no_update(*NAMES)
    case.differs("update", 1, *NAMES)
    case.differs("backward", 2, *NAMES)
    found = case.finding()
    assert (found.cause, found.parameters) == ("stale-optimizer", NAMES)
    assert found.location == OPTIMIZER_LINE
    assert words in found.message


def test_an_early_optimizer_with_spare_tensors_is_fine_if_it_holds_every_parameter():
    case = Case()
    case.fsdp.optimizer(orphans=1, early=True)
    assert case.is_clean()


def test_a_parameter_that_no_optimizer_holds_in_either_run_is_a_warning():
    case = Case()
    for run in case.runs:
        run.optimizer(ALL_BUT_THE_HEAD)
        run.no_update(HEAD)
    found = case.finding()
    assert (found.cause, found.severity, found.parameters) == ("not-optimized", "warning", (HEAD,))


def test_a_parameter_that_is_updated_by_hand_needs_no_optimizer():
    case = Case()
    for run in case.runs:
        run.optimizer(ALL_BUT_THE_HEAD)
    assert case.is_clean()


def test_a_parameter_that_is_in_a_group_only_without_fsdp_is_named():
    case = Case(version=1)
    case.fsdp.optimizer(ALL_BUT_THE_HEAD)
    case.fsdp.no_update(HEAD)
    case.differs("update", 1, HEAD)
    assert case.finding().cause == "optimizer-groups"
    assert f"{HEAD} is in no group with FSDP" in case.finding().message


def test_other_hyperparameters_than_without_fsdp_are_named():
    case = Case(version=1)
    case.reference.optimizer(weight_decay={WEIGHT_0: 0.1})
    case.differs("update", 1, WEIGHT_0)
    found = case.finding()
    assert (found.cause, found.parameters) == ("optimizer-groups", (WEIGHT_0,))
    assert "has weight_decay=0.0 with FSDP, 0.1 without" in found.message


def test_the_same_groups_in_both_runs_are_fine():
    case = Case(version=1)
    for run in case.runs:
        run.optimizer(weight_decay={WEIGHT_0: 0.1})
    assert case.is_clean()


def test_the_group_of_a_frozen_parameter_does_not_matter():
    case = Case(version=1, frozen=[BIAS_0])
    case.reference.optimizer(weight_decay={BIAS_0: 0.1})
    case.fsdp.no_gradient(BIAS_0)
    assert case.is_clean()


@pytest.mark.parametrize(
    ("elements", "never_moved", "causes"),
    [
        (64, 32, ["low-precision-weights"]),
        (64, 31, []),
        (8, 8, ["low-precision-weights"]),
        (7, 7, []),
    ],
)
def test_updates_are_rounded_away_if_half_of_eight_or_more_elements_never_move(
    elements, never_moved, causes
):
    case = Case()
    case.fsdp.rounded_away(HEAD, elements=elements, never_moved=never_moved)
    assert case.report().causes == causes


def test_elements_that_never_move_are_counted_over_all_ranks():
    case = Case()
    case.fsdp.rounded_away(HEAD, elements=32, never_moved=31, rank=0)
    case.fsdp.rounded_away(HEAD, elements=32, never_moved=0, rank=1)
    assert case.is_clean()


def test_elements_that_move_in_the_end_were_not_rounded_away():
    case = Case()
    case.fsdp.rounded_away(HEAD, elements=64, never_moved=64)
    case.fsdp.rounded_away(HEAD, elements=64, never_moved=0)
    assert case.is_clean()


def test_nothing_is_rounded_away_in_a_first_step_at_a_rate_of_zero():
    case = Case(steps=1)
    for run in case.runs:
        run.rates(0)
        run.no_update(*NAMES)
        run.rounded_away(HEAD, elements=64, never_moved=64)
    assert case.report().findings == ()


def test_nothing_is_rounded_away_under_stochastic_rounding():
    case = Case()
    case.fsdp.rounded_away(HEAD, elements=64, never_moved=60)
    case.reference.redrawn("update", HEAD)
    assert case.is_clean()


@pytest.mark.parametrize(("point", "cause"), [("backward", None), ("step", "shards-added")])
def test_a_sum_of_shards_explains_a_difference_after_backward(point, cause):
    case = Case()
    case.reference.shards_added()
    assert case.is_clean()
    case.differs(point, 1, HEAD)
    assert case.finding().cause == cause


@pytest.mark.parametrize(("step", "cause"), [(1, None), (2, "late-unfreeze"), (3, "late-unfreeze")])
def test_unfreezing_explains_a_difference_from_that_step_on(step, cause):
    case = Case()
    case.fsdp.unfrozen(HEAD, step=2)
    case.differs("backward", step, HEAD)
    assert case.finding().cause == cause


def test_unfreezing_explains_a_crash():
    case = Case()
    case.fsdp.unfrozen(HEAD, step=2)
    case.crashes(2)
    assert (case.finding().cause, case.finding().check) == ("late-unfreeze", "completes")


def test_a_parameter_that_is_unfrozen_and_in_no_optimizer_is_an_error():
    case = Case()
    for run in case.runs:
        run.unfrozen(HEAD, step=2)
        run.optimizer(ALL_BUT_THE_HEAD)
        run.no_update(HEAD)
    found = case.finding()
    assert (found.cause, found.check, found.severity) == (
        "late-unfreeze",
        "weights-change",
        "error",
    )


def test_unfreezing_that_does_no_harm_is_fine():
    case = Case()
    case.fsdp.unfrozen(HEAD, step=2)
    assert case.is_clean()
