"""The rules about rates and clearing, each with near twins that it must not name."""

import math

import pytest

from fixtures.traces import FAULT_LINE, HEAD, NAMES, Case
from shardcheck.data.progress import RanDry
from shardcheck.data.schedule import (
    Forecast,
    JobLength,
    RatesSent,
    SchedulerStepped,
    Share,
    Shares,
    Uncleared,
)
from shardcheck.data.topology import Region


def call(step, rate=0.1, argument=None, half_period=None):
    return SchedulerStepped(step, 0, step, "LambdaLR", argument, rate, half_period, FAULT_LINE)


def scheduled(rate_after, steps, pace=1, length=None, half_period=None):
    """`rate_after` takes the number of calls. With a `length`, the rest of the job is forecast."""
    case = Case(steps=steps)
    case.fsdp.rates(*(rate_after(pace * done) for done in range(steps)))
    for calls in range(1, pace * steps + 1):
        case.fsdp.saw(call(math.ceil(calls / pace), rate_after(calls), None, half_period))
    if length:
        coming = range(3, length.steps + 1, 5)
        case.fsdp.saw(Forecast(0, length, [(s, rate_after(pace * (s - 1))) for s in coming]))
    return case


def linear(length, floor=0.0):
    return lambda calls: max(floor, 1 - calls / length)


def cosine(length):
    return lambda calls: (1 + math.cos(math.pi * calls / length)) / 2


def test_the_check_is_skipped_unless_an_optimizer_has_rates():
    assert Case().report().checks["schedule"] == "skipped"
    assert scheduled(linear(3), 3).report().checks["schedule"] == "pass"


def test_rates_that_differ_by_rank_fail_and_explain_a_wrong_update():
    case = Case()
    case.fsdp.rates(0.1, 0.05, rank=0)
    case.fsdp.rates(0.1, 0.1, rank=1)
    assert (case.finding().severity, case.finding().step) == ("error", 2)
    case.differs("update", 2, HEAD)
    assert case.finding().cause == "uneven-rates"


@pytest.mark.parametrize(
    ("ranks", "size"), [({1}, 4), ({0, 1}, 0)], ids=["another stage", "an empty shard"]
)
def test_a_rank_that_holds_nothing_of_a_parameter_may_have_another_rate(ranks, size):
    case = Case()
    for rank, share in enumerate([({0, 1} - ranks or ranks, 4), (ranks, size)]):
        held = Share(frozenset(share[0]), Region((4 * rank,), (share[1],)))
        case.fsdp.saw(Shares(dict.fromkeys(NAMES, held)), rank=rank)
        case.fsdp.rates(0.1 + rank, rank=rank)
    assert case.is_clean()


@pytest.mark.parametrize(("rate", "severity"), [(0.1, "warning"), (0.05, "error")])
def test_a_scheduler_on_each_ranks_loss_is_one_finding(rate, severity):
    case = Case()
    for rank, own in enumerate((0.1, rate)):
        case.fsdp.rates(0.1, own, rank=rank)
        case.fsdp.saw(call(1, argument=2.0 + rank), rank=rank)
    found = case.finding()
    assert (found.cause, found.severity, found.location) == ("uneven-rates", severity, FAULT_LINE)
    assert "is given 2 on rank 0 and 3 on rank 1" in found.message


def test_one_rank_may_schedule_for_all_if_it_sends_the_rate():
    case = Case()
    case.fsdp.rates(0.1, 0.1)
    case.fsdp.saw(call(1), rank=0)
    assert case.finding().cause == "uneven-rates"
    case.fsdp.saw(RatesSent(), rank=0)
    assert case.is_clean()


EXACT, AT_MOST = JobLength(1000, may_end_sooner=False), JobLength(1000, may_end_sooner=True)


@pytest.mark.parametrize(
    ("case", "says"),
    [
        (scheduled(linear(12), 12, pace=2), "is spent from step 7 on"),
        (scheduled(linear(30), 8, length=EXACT), "will be spent by step 33 of 1000"),
        (scheduled(linear(1000, 0.1), 8, 1, EXACT), None),
        (scheduled(linear(1000), 8, 2, AT_MOST), "will end at step 500 of 1000"),
        (scheduled(cosine(1000), 8, 4, EXACT), "will end at step 250 of 1000"),
        (scheduled(cosine(5), 20), "ends at step 5, and climbs again"),
        (scheduled(cosine(30), 8, 1, EXACT, half_period=30), "ends at step 30, and climbs again"),
        (scheduled(linear(11), 12), None),
        (scheduled(linear(2000), 8, 2, EXACT), None),
        (scheduled(linear(30), 8, length=AT_MOST), None),
        (scheduled(lambda calls: cosine(1000)(calls % 1000), 8, 2, EXACT), None),
        (scheduled(lambda calls: abs(calls % 10 - 5), 20), None),
        (scheduled(lambda calls: 0.1 ** min(3, calls // 100), 8, length=EXACT), None),
        (scheduled(lambda calls: float(calls >= 10), 20), None),
        (scheduled(lambda calls: float(not 4 <= calls < 20), 12, length=EXACT), None),
    ],
)
def test_a_schedule_that_ends_long_before_the_job_is_named(case, says):
    if says is None:
        assert case.is_clean()
    else:
        assert (case.finding().cause, case.finding().severity) == ("schedule-too-fast", "warning")
        assert says in case.finding().message


@pytest.mark.parametrize(("facts", "findings"), [([], 1), ([RanDry(None, 100, True, True)], 0)])
def test_a_rate_by_hand_counts_only_while_epochs_are_whole(facts, findings):
    case = Case(steps=8)
    case.fsdp.saw(*facts)
    case.fsdp.rates(1, 1, 0.5, 0.5, 0, 0, 0, 0)
    assert len(case.report().findings) == findings


def test_a_gradient_that_is_applied_again_is_named():
    case = Case()
    case.fsdp.saw(*(Uncleared(step, frozenset({HEAD})) for step in (2, 3)))
    assert (case.finding().cause, case.finding().parameters) == ("uncleared-gradients", (HEAD,))


@pytest.mark.parametrize(("runs", "severities"), [(1, ["error"]), (2, ["error", "warning"])])
def test_it_explains_a_wrong_gradient_only_if_the_reference_clears_it(runs, severities):
    case = Case()
    for run in case.runs[:runs]:
        run.saw(*(Uncleared(step, frozenset({HEAD})) for step in (2, 3)))
    case.differs("backward", 2, HEAD)
    assert [each.severity for each in case.report().findings] == severities


def test_a_gradient_may_stay_while_another_model_steps():
    case = Case(steps=4)
    for step in (2, 4):
        case.fsdp.saw(Uncleared(step, frozenset({HEAD})))
        for run in case.runs:
            run.change(step, moved={HEAD: 0.0})
    assert case.is_clean()


def test_a_parameter_in_no_optimizer_has_one_finding():
    case = Case()
    case.fsdp.saw(*(Uncleared(step, frozenset({HEAD})) for step in (2, 3)))
    for run in case.runs:
        run.optimizer([name for name in NAMES if name != HEAD])
        run.no_update(HEAD)
    assert case.finding().cause == "not-optimized"
