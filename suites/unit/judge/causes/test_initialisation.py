"""The rules about the first weights, each with a near twin that it must not name."""

import math

import pytest

from fixtures.traces import BIAS_0, FAULT_LINE, HEAD, TOLERANCE, WEIGHT_0, WRAP_LINE, Case


def test_a_tensor_that_is_never_filled_is_named():
    case = Case()
    case.fsdp.unfilled("frequencies")
    found = case.finding()
    assert (found.cause, found.parameters) == ("uninitialised-tensor", ("frequencies",))
    assert found.location == FAULT_LINE


def test_an_empty_cache_is_named_only_if_the_first_loss_is_not_finite():
    case = Case()
    case.fsdp.unfilled("cache", may_be_scratch=True)
    assert case.is_clean()
    case.fsdp.change(loss=math.nan)
    assert case.finding().cause == "uninitialised-tensor"


def test_replicas_that_start_apart_are_named():
    case = Case(script=True)
    case.fsdp.holds(HEAD, [1.0, 2.0])
    found = case.finding()
    assert (found.cause, found.parameters, found.step) == ("replica-init", (HEAD,), 0)
    assert (found.rank, found.location) == (1, WRAP_LINE)


def test_replicas_that_part_later_are_not_blamed_on_their_start():
    case = Case()
    case.fsdp.holds(HEAD, [1.0, 2.0], since=1)
    assert (case.finding().check, case.finding().cause) == ("ranks-agree", None)


def test_a_buffer_must_start_alike_on_all_ranks_unless_training_changes_it():
    case = Case()
    case.fsdp.buffer("projection", [1.0, 2.0])
    assert (case.finding().cause, case.finding().parameters) == ("replica-init", ("projection",))
    case.fsdp.change(2, changed_buffers=frozenset({"projection"}))
    assert case.is_clean()


def test_a_buffer_may_differ_by_rank_if_every_rank_computes_its_own():
    case = Case()
    case.fsdp.buffer("labels", [1.0, 2.0])
    case.fsdp.own_buffers("labels", rank=1)
    assert case.finding().cause == "replica-init"
    case.fsdp.own_buffers("labels", rank=0)
    assert case.is_clean()


def test_a_parameter_that_trains_outside_the_units_is_unsynced_however_it_began():
    case = Case(outside=[HEAD])
    case.fsdp.holds(HEAD, [1.0, 2.0])
    assert case.finding().cause == "unsynced-parameter"


def test_weights_that_one_rank_has_loaded_are_named_unless_replicas_show_it():
    case = Case()
    case.reference.unevenly_written(HEAD)
    assert (case.finding().cause, case.finding().parameters) == ("partial-load", (HEAD,))
    case.fsdp.holds(HEAD, [1.0, 2.0])
    assert case.finding().cause == "replica-init"


def test_other_first_weights_than_the_references_are_named():
    case = Case()
    case.differs("start", 1, WEIGHT_0)
    found = case.finding()
    assert (found.cause, found.parameters, found.step) == ("sharded-init", (WEIGHT_0,), 0)


def test_a_draw_explains_only_the_tensor_that_it_went_into():
    case = Case()
    case.reference.redrawn("start", HEAD)
    case.differs("start", 1, WEIGHT_0, HEAD)
    assert (case.finding().cause, case.finding().parameters) == ("sharded-init", (WEIGHT_0,))


def test_first_weights_may_differ_by_rounding():
    case = Case()
    case.differs("start", 1, WEIGHT_0, residual=TOLERANCE)
    assert case.is_clean()


@pytest.mark.parametrize(
    ("name", "norm", "causes"),
    [
        (WEIGHT_0, 0.49, ["sharded-init"]),
        (WEIGHT_0, 0.5, []),
        (WEIGHT_0, 2.0, []),
        (WEIGHT_0, 2.01, ["sharded-init"]),
        (BIAS_0, 10.0, []),
    ],
)
def test_another_random_draw_is_fine_if_its_norm_is_plausible(name, norm, causes):
    case = Case()
    case.reference.redrawn("start", name)
    case.differs("start", 1, name, ratio=0.0, residual=norm)
    assert case.report().causes == causes


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda run: run.unfilled(WEIGHT_0), "uninitialised-tensor"),
        (lambda run: run.untied(WEIGHT_0, HEAD), "broken-tie"),
        (lambda run: run.holds(WEIGHT_0, [1.0, 2.0]), "replica-init"),
    ],
)
def test_a_closer_cause_of_other_first_weights_takes_precedence(fault, cause):
    case = Case()
    case.differs("start", 1, WEIGHT_0)
    fault(case.fsdp)
    assert case.finding().cause == cause
