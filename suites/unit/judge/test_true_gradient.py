"""What the judge makes of the tape's measurements."""

import pytest

from fixtures.traces import EMBED, FAULT_LINE, HEAD, NAMES, TOLERANCE, Case
from shardcheck.data.gradients import Term


def without_reference(**options):
    case = Case(**options)
    case.reference.unmirrored("it is a pipeline")
    return case


def with_factor(factor, ranks=2, micro_batches=1, in_loss=False):
    case = Case(ranks=ranks)
    weight = (factor if in_loss else 1) / (10 * ranks)
    terms = [Term((FAULT_LINE,), "mean", rank, 10, weight) for rank in range(ranks)]
    fit = {"ratio": 1 if in_loss else factor}
    case.on_the_tape(*NAMES, fit=fit, terms=terms, micro_batches=micro_batches)
    return case


@pytest.mark.parametrize(("residual", "verdict"), [(0.99, "pass"), (1.01, "fail")])
def test_the_tolerance_divides_pass_from_fail(residual, verdict):
    case = Case()
    case.on_the_tape(HEAD, fit={"residual": residual * TOLERANCE})
    assert case.report().checks["true-gradient"] == case.report().verdict == verdict


def test_one_parameter_with_another_scale_is_an_error_and_is_named():
    case = Case()
    case.on_the_tape(HEAD, fit={"ratio": 0.7})
    found = case.finding()
    assert (found.severity, found.parameters) == ("error", (HEAD,))
    assert "0.7 times the true one" in found.message


def test_a_scale_that_the_program_gave_one_parameter_itself_is_fine():
    case = Case()
    case.on_the_tape(HEAD, fit={"ratio": 0.1, "factor": 0.1})
    assert case.is_clean()


@pytest.mark.parametrize(
    ("factor", "micro_batches", "words"),
    [
        (2, 1, "2 times too large, which is the number of ranks\n"),
        (1 / 2, 1, "2 times too small, which is the number of ranks\n"),
        (3, 3, "3 times too large, which is the number of micro-batches\n"),
        (2, 2, "the number of ranks or of micro-batches\n"),
        (4, 2, "the number of ranks times that of micro-batches\n"),
    ],
)
def test_a_factor_that_counts_ranks_or_micro_batches_is_a_warning(factor, micro_batches, words):
    found = with_factor(factor, micro_batches=micro_batches).finding()
    assert (found.cause, found.severity) == ("gradient-scale", "warning")
    assert words in found.message


@pytest.mark.parametrize("factor", [0.3, 3, 64, 2**16])
def test_any_other_factor_may_be_meant(factor):
    assert with_factor(factor).is_clean()


@pytest.mark.parametrize(("alone", "causes"), [(1.0, ["gradient-scale"]), (0.5, [])])
def test_a_factor_that_stays_on_one_rank_is_a_loss_weight(alone, causes):
    case = with_factor(0.5, in_loss=True)
    case.on_one_rank(10, alone / 10)
    assert case.report().causes == causes


@pytest.mark.parametrize(
    "changes",
    [
        {"fit": {"residual": 1.0}, "caveat": "a hook changes a gradient"},
        {"fit": {}, "unjudged": {EMBED: "a hook changes a gradient"}},
    ],
)
def test_a_tape_in_doubt_leaves_the_verdict_to_the_reference_if_there_is_one(changes):
    plain, split = Case(), without_reference()
    for case in (plain, split):
        case.on_the_tape(HEAD, **changes)
        assert case.report().checks["true-gradient"] == "skipped"
        assert "a hook changes a gradient" in " ".join(str(case.report()).split())
    assert (plain.report().verdict, split.report().verdict) == ("pass", "inconclusive")
    assert "Not checked: true-gradient" in str(plain.report())


def test_what_the_reference_has_found_is_not_reported_twice():
    case = Case()
    case.differs("backward", 1, HEAD)
    case.on_the_tape(HEAD, fit={"residual": 1.0})
    assert [line.partition(":")[0] for line in case.finding().symptoms] == ["true-gradient"]


@pytest.mark.parametrize(("other", "causes"), [(0.5, []), (0.5001, ["local-clip"])])
def test_all_ranks_must_clip_by_one_factor(other, causes):
    case = without_reference()
    case.on_the_tape(clips=[dict.fromkeys(NAMES, each) for each in (0.5, other)], norms=(1.0, 0.1))
    assert case.report().causes == causes


def test_a_clip_to_a_round_norm_over_the_root_of_the_ranks_has_counted_replicas():
    case = without_reference()
    case.on_the_tape(clips=[dict.fromkeys(NAMES, 0.5)] * 2, norms=(2**-0.5, 0.1))
    assert case.report().causes == ["replicas-counted"]
