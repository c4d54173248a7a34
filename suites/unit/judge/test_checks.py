"""Each check says what was seen, and with no cause its finding guesses nothing."""

import math
import signal

import pytest

from fixtures.traces import (
    BIAS_1,
    FAULT_LINE,
    HEAD,
    LOSS_NOISE,
    NAMES,
    TOLERANCE,
    WEIGHT_0,
    WEIGHT_1,
    Case,
)

USUAL_CHECKS = (
    "loss-curve",
    "gradients-arrive",
    "weights-change",
    "gradients-match",
    "true-gradient",
    "updates-match",
    "ranks-agree",
    "schedule",
    "sharded",
    "finite",
    "completes",
)
LARGEST_LOSS = 2.0


def failed(case):
    return {check for check, outcome in case.report().checks.items() if outcome == "fail"}


def test_a_correct_run_passes_every_check_exactly():
    case = Case()
    case.fsdp.rates(0.1)
    report = case.report()
    assert (report.verdict, report.findings, report.exact) == ("pass", (), True)
    assert report.checks == dict.fromkeys(USUAL_CHECKS, "pass")
    assert (report.steps, report.fsdp_version, report.units) == (3, 2, 3)
    assert report.fsdp_loss == report.reference_loss == pytest.approx((1.5, 0.75, 0.5))


@pytest.mark.parametrize("point", ["backward", "step", "update"])
def test_a_difference_of_one_tolerance_passes_but_is_not_exact(point):
    case = Case()
    case.differs(point, 2, HEAD, residual=TOLERANCE)
    report = case.report()
    assert (report.verdict, report.findings, report.exact) == ("pass", (), False)
    assert report.differences[HEAD] == (0, 1, 0)


@pytest.mark.parametrize(
    ("point", "check", "words"),
    [
        ("backward", "gradients-match", "as soon as backward ends"),
        ("step", "gradients-match", "when it reaches the optimizer"),
        ("update", "updates-match", "Its gradient was right"),
    ],
)
def test_a_difference_just_above_the_tolerance_fails(point, check, words):
    case = Case()
    case.differs(point, 2, HEAD, residual=1.01 * TOLERANCE)
    found = case.finding()
    assert (found.check, found.cause, found.parameters, found.step) == (check, None, (HEAD,), 2)
    assert words in found.message
    assert failed(case) == {check}


def test_a_difference_that_is_not_a_number_fails():
    case = Case()
    case.differs("update", 1, HEAD, residual=math.nan)
    assert failed(case) == {"updates-match"}


def test_the_worst_parameter_is_named_first():
    case = Case()
    case.differs("backward", 1, WEIGHT_0, residual=0.1)
    case.differs("backward", 1, HEAD, residual=0.3)
    assert case.finding().parameters == (HEAD, WEIGHT_0)


def test_a_loss_may_differ_by_the_rounding_of_the_largest_loss():
    case = Case()
    case.fsdp.change(3, rank=0, loss=1 / 3 + 0.9 * LOSS_NOISE * LARGEST_LOSS)
    assert case.is_clean()
    assert not case.report().exact


@pytest.mark.parametrize("error", [1.1 * LOSS_NOISE * LARGEST_LOSS, -0.1])
def test_a_loss_that_differs_by_more_fails_on_its_rank(error):
    case = Case()
    case.fsdp.change(2, rank=1, loss=1 + error)
    found = case.finding()
    assert (found.check, found.step, found.rank) == ("loss-curve", 2, 1)


def test_a_loss_that_is_nan_only_with_fsdp_leaves_the_curve():
    case = Case()
    case.fsdp.change(2, rank=1, loss=math.nan)
    assert failed(case) == {"loss-curve", "finite"}


def test_a_gradient_that_arrives_only_without_fsdp_fails():
    case = Case()
    case.fsdp.no_gradient(HEAD)
    case.reference.reached(*NAMES)
    case.differs("backward", 1, HEAD, ratio=0.0)
    found = case.finding()
    assert (found.check, found.parameters, found.step) == ("gradients-arrive", (HEAD,), 1)
    assert failed(case) == {"gradients-arrive", "gradients-match"}


def without_a_gradient(**options):
    case = Case(**options)
    for run in case.runs:
        run.no_gradient(HEAD)
    return case


@pytest.mark.parametrize(
    ("options", "severity"),
    [({}, "error"), ({"stock": True}, "warning"), ({"script": True}, "warning")],
)
def test_an_unused_parameter_is_an_error_if_it_could_have_been_declared(options, severity):
    found = without_a_gradient(**options).finding()
    assert (found.check, found.severity) == ("gradients-arrive", severity)
    assert found.parameters == (HEAD,)


@pytest.mark.parametrize("pattern", [HEAD, "head", "h*"])
def test_a_parameter_that_is_declared_unused_needs_no_gradient(pattern):
    assert without_a_gradient(unused=[pattern]).is_clean()


def test_the_start_of_a_name_does_not_declare_it_unused():
    assert failed(without_a_gradient(unused=["hea"])) == {"gradients-arrive"}


def test_a_frozen_parameter_needs_no_gradient():
    assert without_a_gradient(frozen=[HEAD]).is_clean()


def test_a_gradient_of_zero_has_arrived_if_backward_reached_it():
    case = without_a_gradient()
    case.reference.reached(HEAD)
    assert case.is_clean()


def test_a_script_may_keep_parameters_that_it_neither_uses_nor_optimizes():
    case = without_a_gradient(script=True)
    for run in case.runs:
        run.optimizer(NAMES[:-1])
    assert case.is_clean()


def test_a_weight_that_moves_only_without_fsdp_fails():
    case = Case()
    case.fsdp.no_update(HEAD)
    case.differs("update", 1, HEAD)
    found = case.finding()
    assert (found.check, found.parameters) == ("weights-change", (HEAD,))
    assert found.headline == "1 of 6 parameters never change with FSDP"


def test_a_model_that_is_static_in_both_runs_fails():
    case = Case()
    for run in case.runs:
        run.no_update(*NAMES)
    assert (case.finding().check, case.finding().parameters) == ("weights-change", NAMES)


def test_replicas_that_drift_apart_fail_from_that_step():
    case = Case(ranks=3)
    case.fsdp.holds(HEAD, [1.0, 1.0, 1.5], since=2)
    found = case.finding()
    assert (found.check, found.step, found.rank) == ("ranks-agree", 2, 2)
    assert found.headline == f"Ranks 0 and 2 disagree on {HEAD} from step 2"


def test_replicas_that_hold_the_same_values_agree():
    case = Case()
    case.fsdp.holds(HEAD, [1.5, 1.5])
    assert case.is_clean()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"ranks": 1}, "single rank"), ({"shards": 1, "replicas": 2}, "NO_SHARD")],
)
def test_units_that_split_nothing_are_a_warning_which_strict_makes_fail(options, words):
    case = Case(**options)
    found = case.finding()
    assert (found.check, found.severity) == ("sharded", "warning")
    assert words in found.message
    assert (case.report().verdict, case.report(strict=True).verdict) == ("pass", "fail")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_fails(value):
    case = Case(stock=True)
    case.fsdp.change(2, rank=1, applied={BIAS_1: value})
    found = case.finding()
    assert (found.check, found.severity, found.step, found.rank) == ("finite", "error", 2, 1)
    assert found.parameters == (BIAS_1,)


def test_a_weight_that_is_not_finite_fails():
    case = Case()
    case.fsdp.shifts(WEIGHT_1, math.inf, step=3)
    assert case.finding().headline == f"The weight of {WEIGHT_1} is not finite at step 3, on rank 0"


@pytest.mark.parametrize(("stock", "severity"), [(False, "error"), (True, "warning")])
def test_a_loss_that_is_nan_in_both_runs_is_not_a_difference(stock, severity):
    case = Case(stock=stock)
    for run in case.runs:
        run.change(2, loss=math.nan)
    assert (case.finding().check, case.finding().severity) == ("finite", severity)
    assert case.report().fsdp_loss[1] is None


def test_a_step_that_the_loss_scaler_skips_may_overflow():
    case = Case()
    case.fsdp.change(1, skipped=True, applied={HEAD: math.inf})
    case.differs("backward", 1, HEAD)
    assert case.is_clean()
    assert case.report().notes == ("The loss scaler skipped 1 of the steps.",)


def test_a_step_that_only_one_rank_skips_is_still_judged():
    case = Case()
    case.fsdp.change(1, rank=0, skipped=True, applied={HEAD: math.inf})
    assert failed(case) == {"finite"}


def test_a_crash_fails_with_its_rank_step_line_and_output():
    case = Case()
    case.crashes(2, "ValueError: no such key", rank=1)
    found = case.finding()
    assert (found.check, found.step, found.rank, found.location) == ("completes", 2, 1, FAULT_LINE)
    assert found.message == "Rank 1 raised ValueError at train.py:30\nno such key"
    assert "ValueError: no such key" in found.traceback
    assert (case.report().doubts, case.report().output) == ((), "output of rank 1")


def test_checks_with_nothing_to_look_at_are_skipped():
    case = Case()
    case.crashes(1)
    skipped = dict.fromkeys(USUAL_CHECKS, "skipped")
    assert case.report().checks == skipped | {"sharded": "pass", "completes": "fail"}


@pytest.mark.parametrize(
    ("kind", "details", "words"),
    [
        ("died", {"exit_code": -signal.SIGKILL}, "out of memory"),
        ("died", {"exit_code": -signal.SIGSEGV}, "segmentation fault"),
        ("died", {"exit_code": -signal.SIGTERM}, "signal 15"),
        ("died", {"exit_code": 3}, "exited with status 3"),
        ("raised", {"error": "SystemExit: 2"}, "called exit(2)"),
        ("lost", {}, "was lost"),
        ("deadlock", {}, "wait for each other"),
    ],
)
def test_each_ending_is_put_in_words(kind, details, words):
    case = Case()
    case.fsdp.ends(kind, rank=1, **details)
    assert (case.finding().check, case.finding().rank) == ("completes", 1)
    assert words in case.finding().message


def test_a_timeout_fails():
    case = Case()
    case.fsdp.ends("timeout")
    assert failed(case) == {"completes"}


def test_a_rank_that_died_is_blamed_before_one_that_raised_for_want_of_it():
    case = Case()
    case.fsdp.raises("RuntimeError: Connection closed by peer", rank=0)
    case.fsdp.ends("died", rank=1, exit_code=-signal.SIGKILL)
    assert case.finding().rank == 1


def test_the_optional_checks_are_listed_when_asked_for():
    case = Case()
    case.fsdp.rates(0.1)
    case.resumed(after=1)
    case.joined()
    assert case.report().checks == dict.fromkeys((*USUAL_CHECKS, "resume", "joined-batch"), "pass")
    assert case.is_clean()


@pytest.mark.parametrize("which", [0, 1], ids=["saving", "loading"])
def test_a_crash_in_saving_or_loading_fails_the_resume_check(which):
    case = Case()
    case.resumed(after=1)[which].raises("KeyError: optimizer")
    assert (case.finding().check, case.finding().cause) == ("resume", None)
    assert failed(case) == {"resume"}


def test_a_crash_on_the_joined_batch_fails_that_check():
    case = Case()
    case.joined().fsdp.raises()
    assert failed(case) == {"joined-batch"}


@pytest.mark.parametrize(("tolerances", "checks"), [(1.3, set()), (1.5, {"joined-batch"})])
def test_the_joined_batch_judges_the_model_as_a_whole(tolerances, checks):
    case = Case()
    joined = case.joined()
    joined.differs("step", 1, HEAD, residual=tolerances * TOLERANCE)
    joined.differs("step", 1, WEIGHT_0, residual=0.1 * TOLERANCE)
    assert failed(case) == checks


def test_each_note_is_given_once():
    case = Case(planned_steps=8, divide_factor=4.0)
    case.fsdp.note("Every rank says this.")
    case.has_no_tape()
    assert case.report(notes=("From the launch.",)).notes == (
        "From the launch.",
        "Every rank says this.",
        "The program took 3 of 8 steps.",
        "The tape saw no optimizer step on the model's parameters.",
        "Every unit divides its gradients by 4. The loss must fit that.",
    )
