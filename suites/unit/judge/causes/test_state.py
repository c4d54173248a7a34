import pytest

from fixtures.state_traces import (
    average,
    changes_buffer,
    keeps_copy,
    reads_buffer,
    trains_loose,
    weights,
)
from fixtures.traces import EMBED, FAULT_LINE, Case

RIGHT, STILL = average(weights(0)), [weights(0)] * 4
APART, ALIKE = [(1, 2), (3, 4), (5, 6)], [(1, 1), (3, 3), (5, 5)]


def with_copies(ours, theirs, is_shard):
    case = Case()
    for rank in range(2):
        keeps_copy(case.fsdp, ours[rank], rank, is_shard=is_shard)
        keeps_copy(case.reference, theirs[rank], rank)
    return case


def test_a_sharded_average_must_move_on_every_rank():
    finding = with_copies([RIGHT, STILL], [RIGHT, STILL], is_shard=True).finding()
    assert (finding.cause, finding.parameters, finding.step) == ("stale-copy", (EMBED,), 1)
    assert "never changes with FSDP on rank 1" in finding.message


def test_a_whole_average_may_move_on_one_rank_only():
    assert with_copies([RIGHT, STILL], [RIGHT, RIGHT], is_shard=False).is_clean()


@pytest.mark.parametrize(("ours", "causes"), [(RIGHT, []), (STILL, ["stale-copy"])])
def test_averages_that_start_from_other_draws_are_compared_all_the_same(ours, causes):
    theirs = average(weights(0)[::-1])
    assert with_copies([ours] * 2, [theirs] * 2, is_shard=True).report().causes == causes


def test_an_average_at_another_rate_is_wrong():
    ours = average(weights(0), rate=0.2)
    assert with_copies([ours] * 2, [RIGHT] * 2, is_shard=False).finding().cause == "stale-copy"


def test_a_copy_of_weights_that_have_gone_wrong_is_no_finding_of_its_own():
    case = with_copies([STILL] * 2, [RIGHT] * 2, is_shard=True)
    case.differs("update", 1, EMBED)
    assert case.finding().cause is None


def test_a_copy_that_only_one_run_shows_is_not_judged():
    case = Case()
    keeps_copy(case.reference, RIGHT, 0)
    assert case.is_clean()


@pytest.mark.parametrize(
    ("digests", "details", "severities"),
    [
        ([(1, 1), (2, 2), (3, 4)], {}, ["error"]),
        (ALIKE, {}, []),
        ([(1, 2), (3, 3), (4, 5)], {}, []),
        (APART, {"per_sample": True}, []),
        (APART, {"first": (0, 1)}, []),
        (APART, {"first": (0, 1), "seeds": (0, 1)}, ["warning"]),
        (APART, {"first": (0, 1), "is_averaged": True}, ["error"]),
    ],
)
def test_a_tensor_outside_the_model_must_stay_alike_unless_it_is_each_ranks_own(
    digests, details, severities
):
    case = Case()
    trains_loose(case.fsdp, digests, **details)
    found = [(each.cause, each.severity) for each in case.report().findings]
    assert found == [("unsynced-parameter", severity) for severity in severities]


def with_buffer(values, read, **details):
    case = Case()
    for run in case.runs:
        changes_buffer(run, values, **details)
    reads_buffer(case.reference, read)
    return case


def test_a_buffer_that_is_read_while_it_differs_by_rank_is_a_warning():
    finding = with_buffer(APART, APART[:2]).finding()
    assert (finding.cause, finding.severity) == ("buffer-drift", "warning")
    assert (finding.step, finding.location) == (2, FAULT_LINE)


@pytest.mark.parametrize("read", [[], ALIKE[:2]])
def test_a_buffer_may_differ_by_rank_while_it_is_not_read(read):
    assert with_buffer(APART, read).is_clean()


@pytest.mark.parametrize(("is_kept", "causes"), [(True, ["buffer-drift"]), (False, [])])
def test_a_buffer_that_is_set_once_is_a_cache_unless_the_model_keeps_it(is_kept, causes):
    assert with_buffer([(1, 2)] * 3, [(1, 2)] * 2, is_kept=is_kept).report().causes == causes


@pytest.mark.parametrize("ours", [[(1, 1), (2, 2), (5, 5)], []])
@pytest.mark.parametrize(("read", "severity"), [(ALIKE[:2], "error"), ([], "warning")])
def test_a_buffer_that_leaves_the_references_is_an_error_if_it_is_read(ours, read, severity):
    case = Case()
    changes_buffer(case.fsdp, ours)
    changes_buffer(case.reference, ALIKE)
    reads_buffer(case.reference, read)
    assert (case.finding().cause, case.finding().severity) == ("buffer-differs", severity)
