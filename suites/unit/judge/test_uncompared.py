"""A check that could not compare everything is skipped, and a note says why."""

import pytest

from fixtures.traces import BIAS_0, HEAD, WEIGHT_0, Case


@pytest.mark.parametrize(("name", "outcome"), [(BIAS_0, "pass"), (WEIGHT_0, "skipped")])
def test_faint_updates_count_by_their_share_of_the_elements(name, outcome):
    case = Case()
    case.reference.faint_updates(name)
    assert (case.report().checks["updates-match"], case.report().verdict) == (outcome, "pass")


def test_updates_that_stand_out_later_were_compared():
    case = Case()
    case.reference.faint_updates(WEIGHT_0)
    case.reference.faint_updates()
    assert case.report().checks["updates-match"] == "pass"


@pytest.mark.parametrize(
    ("point", "skipped"),
    [("start", []), ("step", ["gradients-match"]), ("update", ["updates-match"])],
)
def test_a_draw_skips_the_check_of_its_point(point, skipped):
    case = Case()
    case.fsdp.rates(0.1)
    case.reference.redrawn(point, HEAD)
    report = case.report()
    assert [name for name, outcome in report.checks.items() if outcome == "skipped"] == skipped
    assert ("train.py:30" in " ".join(report.notes)) == bool(skipped)


def test_a_draw_hides_no_difference_in_another_tensor():
    case = Case()
    case.reference.redrawn("update", HEAD)
    case.differs("update", 1, WEIGHT_0)
    assert case.report().checks["updates-match"] == "fail"
