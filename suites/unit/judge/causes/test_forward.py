"""The rules about how the model is run, each with a near twin that it must not name."""

import pytest

from fixtures.traces import EMBED, FAULT_LINE, HEAD, WEIGHT_0, Case

HABITS = pytest.mark.parametrize(
    ("habit", "cause", "name"),
    [
        pytest.param(lambda run: run.bypassed(HEAD), "bypassed-forward", HEAD, id="bypass"),
        pytest.param(
            lambda run: run.output_modified("layers.0"), "output-modified", "layers.0", id="view"
        ),
    ],
)


@HABITS
def test_a_risky_habit_explains_a_crash(habit, cause, name):
    case = Case()
    habit(case.fsdp)
    case.crashes(1)
    found = case.finding()
    assert (found.cause, found.check, found.parameters) == (cause, "completes", (name,))
    assert (found.location, "boom" in found.traceback) == (FAULT_LINE, True)


@HABITS
def test_a_risky_habit_explains_a_wrong_gradient(habit, cause, name):
    case = Case()
    habit(case.fsdp)
    case.differs("backward", 1, WEIGHT_0)
    found = case.finding()
    assert (found.cause, found.check, found.parameters) == (cause, "gradients-match", (name,))


def test_risky_habits_that_do_no_harm_are_fine():
    case = Case()
    case.fsdp.bypassed(HEAD)
    case.fsdp.output_modified("layers.0")
    assert case.is_clean()


def test_the_bypass_that_crashed_is_named_before_an_earlier_one():
    case = Case()
    case.fsdp.bypassed(EMBED)
    case.fsdp.bypassed(HEAD, crashed_there=True)
    case.crashes(1)
    assert case.finding().parameters == (HEAD,)


def test_the_use_of_half_a_broken_tie_is_no_bypass():
    case = Case()
    case.fsdp.bypassed(HEAD)
    case.fsdp.untied(EMBED, HEAD)
    case.crashes(1)
    assert case.finding().cause == "broken-tie"


@pytest.mark.parametrize(
    ("is_buffer", "use", "error", "by_accelerate", "severity"),
    [
        (True, "angle", 0.001, False, "error"),
        (True, "angle", 0.099, True, "warning"),
        (True, "angle", 0.1, True, "error"),
        (False, "angle", 0.1, False, "error"),
        (False, "index", 1.0, False, "error"),
        (False, None, 1.0, False, "warning"),
    ],
)
def test_a_lossy_cast_is_named(is_buffer, use, error, by_accelerate, severity):
    case = Case()
    case.fsdp.wrapped(by_accelerate=by_accelerate)
    case.reference.rounded("rotary", is_buffer=is_buffer, use=use, error=error)
    found = case.finding()
    assert (found.cause, found.severity, found.parameters) == ("lossy-cast", severity, ("rotary",))
    assert case.report().checks.get("precision") == ("fail" if severity == "error" else None)


def test_a_small_error_in_the_angle_of_an_input_is_fine():
    case = Case()
    case.reference.rounded("rotary", is_buffer=False, use="angle", error=0.099)
    assert case.is_clean()


def test_a_grave_cast_is_named_before_a_larger_harmless_one():
    case = Case()
    case.reference.rounded("counts", is_buffer=False, use=None, error=8.0)
    case.reference.rounded("rotary", is_buffer=False, use="angle", error=0.2)
    assert (case.finding().severity, case.finding().parameters) == ("error", ("rotary", "counts"))
