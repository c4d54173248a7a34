"""The rules about activation checkpointing, each with a near twin that it must not name."""

from fixtures.traces import BIAS_0, FAULT_LINE, NAMES, WEIGHT_0, Case


def cut_off_from_backward(**options):
    case = Case(**options)
    for run in case.runs:
        run.checkpointed_without_gradient("layers.0")
        run.no_gradient(WEIGHT_0, BIAS_0)
    return case


def test_layers_without_a_gradient_in_a_reentrant_checkpoint_are_named():
    found = cut_off_from_backward().finding()
    assert (found.cause, found.parameters) == ("checkpoint-no-grad", (WEIGHT_0, BIAS_0))
    assert found.location == FAULT_LINE


def test_frozen_or_unused_layers_in_such_a_checkpoint_are_fine():
    assert cut_off_from_backward(frozen=[WEIGHT_0, BIAS_0]).is_clean()
    assert cut_off_from_backward(unused=["layers.0"]).is_clean()


def test_a_missing_gradient_outside_the_checkpoint_is_not_blamed_on_it():
    case = Case()
    for run in case.runs:
        run.checkpointed_without_gradient("layers.1")
        run.no_gradient(WEIGHT_0)
    assert (case.finding().check, case.finding().cause) == ("gradients-arrive", None)


def test_a_checkpoint_that_only_the_reference_never_enters_is_named():
    case = Case(version=1)
    case.reference.checkpointed_without_gradient("layers.0")
    case.reference.reached(*set(NAMES) - {WEIGHT_0})
    assert (case.finding().cause, case.finding().parameters) == ("checkpoint-no-grad", (WEIGHT_0,))
    assert "FSDP1 hides that" in case.finding().message


def test_recomputation_that_draws_new_random_numbers_is_named():
    case = Case()
    case.fsdp.recomputed("layers.0", drew_random_numbers=True)
    found = case.finding()
    assert (found.cause, found.parameters) == ("checkpoint-rng", ("layers.0",))
    assert case.report().checks["gradients-match"] == "fail"


def test_recomputation_that_keeps_the_random_state_is_fine():
    case = Case()
    case.fsdp.recomputed("layers.0")
    case.in_train_mode().recomputed("layers.0")
    assert case.is_clean()


def test_checkpointing_that_is_skipped_in_eval_mode_is_named():
    case = Case()
    case.fsdp.checkpointing_in_eval_mode("layers")
    case.in_train_mode().recomputed("layers.0")
    assert case.finding().cause == "checkpointing-inactive"
    assert case.report().checks["checkpointing"] == "fail"


def test_a_switch_that_does_nothing_in_train_mode_either_is_no_checkpointing():
    case = Case()
    case.fsdp.checkpointing_in_eval_mode("layers")
    case.in_train_mode().recomputed("head")
    assert case.is_clean()


def test_checkpointing_that_recomputes_in_eval_mode_is_fine():
    case = Case()
    case.fsdp.checkpointing_in_eval_mode("layers")
    case.fsdp.recomputed("layers.0")
    case.in_train_mode().recomputed("layers.0")
    assert case.is_clean()
