"""The rules about the size of gradients, each with a near twin that it must not name."""

import math

import pytest

from fixtures.traces import BIAS_1, FAULT_LINE, HEAD, NAMES, TOLERANCE, WEIGHT_0, WEIGHT_1, Case
from shardcheck.data.schedule import Clipped, OverflowChecked, Share, Shares
from shardcheck.data.topology import Region


def clipping(factors, reference, *, point="step", names=NAMES, version=1):
    case = Case(version=version)
    case.fsdp.clipped()
    for rank, factor in enumerate(factors):
        case.fsdp.multiplies_gradients(factor, rank)
    case.reference.multiplies_gradients(reference)
    case.differs(point, 1, *names)
    return case


def test_ranks_that_clip_unequally_and_too_little_are_named():
    found = clipping([0.4, 0.6], 0.3).finding()
    assert (found.cause, found.step, found.location) == ("local-clip", 1, FAULT_LINE)
    assert "scale by 0.4 and 0.6; the whole gradient's norm calls for 0.3." in found.message


def test_the_fix_for_local_clipping_depends_on_the_version_of_fsdp():
    assert "model.clip_grad_norm_" in clipping([0.4, 0.6], 0.3, version=1).finding().fix
    assert "DTensors" in clipping([0.4, 0.6], 0.3, version=2).finding().fix


@pytest.mark.parametrize("factor", [1.0, 2**-16], ids=["as they are", "only unscaled"])
def test_shards_that_are_all_below_the_limit_are_local_clipping_and_no_wrong_scale(factor):
    case = clipping([factor, factor], 0.8 * factor)
    case.differs("step", 1, *NAMES, ratio=1.25)
    assert case.finding().cause == "local-clip"


@pytest.mark.parametrize(
    ("reference", "cause"),
    [(0.25, None), (2**-16, None), (0.2501, "local-clip"), (0.2499, "local-clip")],
)
def test_a_power_of_two_in_the_reference_is_unscaling_and_no_clipping(reference, cause):
    assert clipping([0.4, 0.6], reference).finding().cause == cause


@pytest.mark.parametrize(("spread", "cause"), [(0.9e-4, None), (1.1e-4, "local-clip")])
def test_ranks_that_clip_alike_do_not_clip_locally(spread, cause):
    assert clipping([0.4, 0.4 * (1 + spread)], 0.3).finding().cause == cause


@pytest.mark.parametrize(("spread", "cause"), [(0.009, "local-clip"), (0.011, None)])
def test_clipping_has_one_factor_for_all_of_a_ranks_gradients(spread, cause):
    case = clipping([0.4, 0.6], 0.3)
    case.fsdp.change(rank=0, applied={HEAD: 0.4 * (1 + spread)})
    assert case.finding().cause == cause


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(clipping([0.1, 0.2], 0.3), id="more than the reference"),
        pytest.param(clipping([0.4, 1.1], 0.3), id="a factor above 1"),
        pytest.param(clipping([0.4, 0.6], 0.3, point="backward"), id="wrong before clipping"),
        pytest.param(clipping([0.4, 0.6], 0.3, names=[HEAD]), id="one parameter"),
    ],
)
def test_other_factors_are_not_local_clipping(case):
    assert (case.finding().check, case.finding().cause) == ("gradients-match", None)


@pytest.mark.parametrize("ratio", [0.5, 1.01, 2.0])
def test_a_unit_whose_gradient_is_a_multiple_of_the_references_is_named(ratio):
    case = Case()
    case.differs("backward", 2, WEIGHT_1, BIAS_1, ratio=ratio)
    found = case.finding()
    assert (found.cause, found.parameters, found.step) == ("gradient-scale", (WEIGHT_1, BIAS_1), 2)
    assert f"In layers.1 it is {ratio:g} times" in found.message


def test_a_multiple_of_only_some_gradients_of_a_unit_is_no_fault_of_its_reduction():
    case = Case()
    case.differs("backward", 1, WEIGHT_1, ratio=0.5)
    assert (case.finding().cause, case.finding().fix) == (None, "")


@pytest.mark.parametrize(("tolerances", "cause"), [(0.9, "gradient-scale"), (1.1, None)])
def test_a_multiple_must_fit_within_rounding(tolerances, cause):
    turned, uneven = Case(), Case()
    turned.differs("backward", 1, WEIGHT_1, BIAS_1, ratio=0.5, residual=tolerances * TOLERANCE)
    uneven.differs("backward", 1, WEIGHT_1, ratio=0.5)
    uneven.differs("backward", 1, BIAS_1, ratio=0.5 + tolerances * TOLERANCE)
    assert (turned.finding().cause, uneven.finding().cause) == (cause, cause)


@pytest.mark.parametrize(
    ("point", "name", "ratio"),
    [
        pytest.param("backward", BIAS_1, 0.5, id="two elements"),
        pytest.param("backward", WEIGHT_1, 0.0, id="zero"),
        pytest.param("backward", WEIGHT_1, -1.0, id="reversed"),
        pytest.param("update", WEIGHT_1, 0.5, id="an update"),
    ],
)
def test_other_multiples_are_not_a_wrong_scale(point, name, ratio):
    case = Case()
    case.differs(point, 1, name, ratio=ratio)
    assert case.finding().cause is None


def test_a_multiple_is_a_coincidence_if_another_unit_is_wrong_in_another_way():
    case = Case()
    case.differs("backward", 1, WEIGHT_1, ratio=0.5)
    case.differs("backward", 1, WEIGHT_0)
    assert case.finding().cause is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda run: run.output_modified("layers.1"), "output-modified"),
        (lambda run: run.unfrozen(WEIGHT_1, step=1), "late-unfreeze"),
        (lambda run: run.untied(WEIGHT_0, WEIGHT_1), "broken-tie"),
    ],
)
def test_a_fault_that_changes_a_gradients_size_takes_precedence_over_the_scale(fault, cause):
    case = Case()
    case.differs("backward", 1, WEIGHT_1, ratio=0.5)
    fault(case.fsdp)
    assert case.finding().cause == cause


def with_tokens(counts, **options):
    case = Case(script=True, steps=len(counts))
    case.weighs_tokens(*counts, **options)
    return case


def test_a_rank_with_half_as_many_tokens_again_in_each_of_four_steps_is_an_error():
    case = with_tokens([(100, 150)] * 4)
    found = case.finding()
    assert (found.cause, found.severity, found.rank) == ("uneven-token-mean", "error", 1)
    assert (found.location, case.report().checks["joined-batch"]) == (FAULT_LINE, "fail")
    assert "over 100 and 150 tokens" in found.message


@pytest.mark.parametrize(
    "counts",
    [
        pytest.param([(100, 300)] * 3, id="three steps"),
        pytest.param([(100, 300)] * 3 + [(300, 100)], id="not always the same rank"),
        pytest.param([(100, 300)] * 3 + [(100, 149)], id="one step nearly even"),
        pytest.param([(100, 300)] * 3 + [(0, 0)], id="one step without tokens"),
        pytest.param([(100, 111)] * 4, id="a tenth"),
    ],
)
def test_uneven_tokens_that_may_be_noise_are_a_warning(counts):
    case = with_tokens(counts)
    found = case.finding()
    assert (found.cause, found.severity, found.rank) == ("uneven-token-mean", "warning", None)
    assert (case.report().verdict, "joined-batch" in case.report().checks) == ("pass", False)


def test_the_warning_gives_the_step_that_caused_it():
    found = with_tokens([(100, 101), (100, 160), (102, 100)]).finding()
    assert "over 100 and 160 tokens" in found.message
    assert "1.6 times" in found.message


def test_tokens_that_are_nearly_even_are_fine():
    assert with_tokens([(100, 109)] * 4).is_clean()


def test_uneven_tokens_that_are_divided_by_the_count_of_all_ranks_are_fine():
    assert with_tokens([(100, 300)] * 4, own_mean=False).is_clean()


@pytest.mark.parametrize(("loss", "cause"), [(1.75, "uneven-token-mean"), (1.5, None), (3.0, None)])
def test_a_joined_loss_must_be_another_mean_of_the_ranks_losses_to_be_named(loss, cause):
    case = Case()
    joined = case.joined()
    joined.fsdp.change(loss=loss)  # The ranks' own losses are 1 and 2.
    joined.differs("step", 1, HEAD)
    assert (case.finding().check, case.finding().cause) == ("joined-batch", cause)


def test_another_joined_loss_with_the_same_gradient_is_fine():
    case = Case()
    case.joined().fsdp.change(loss=1.75)
    assert case.is_clean()


@pytest.mark.parametrize("fields", [{"inputs": 7}, {"inputs": None, "loss": 1.0}])
def test_the_same_batches_on_all_ranks_are_a_warning(fields):
    case = Case()
    for run in case.runs:
        run.change(**fields)
    assert (case.finding().cause, case.finding().severity) == ("same-batches", "warning")


@pytest.mark.parametrize("fields", [{"step": 1, "inputs": 7}, {"inputs": None}, {"loss": 1.0}])
def test_batches_that_differ_in_some_step_are_fine(fields):
    case = Case()
    for run in case.runs:
        run.change(**fields)
    assert case.is_clean()


def holding(*starts):
    """Each rank has the shard of every parameter that begins at its entry of `starts`."""
    case = Case(ranks=len(starts), version=1)
    for rank, start in enumerate(starts):
        share = Share(frozenset(range(len(starts))), Region((start,), (4,)))
        case.fsdp.saw(Shares(dict.fromkeys(NAMES, share)), rank=rank)
    return case


@pytest.mark.parametrize(
    ("starts", "norms", "max_norm", "causes"),
    [
        pytest.param((0, 4), (0.3, 0.4), 1, ["local-clip"], id="own norms"),
        pytest.param((0, 4), (0.5, 0.50001), 1, [], id="one norm"),
        pytest.param((0, 0), (0.3, 0.4), 1, [], id="replicas"),
        pytest.param((0, 4), (0.3, 0.4), math.inf, [], id="for the log"),
        pytest.param((0, 4), (math.nan, math.nan), 1, [], id="an overflow"),
        pytest.param((0, 4), (None, None), 1, [], id="DTensors"),
    ],
)
def test_a_clip_that_has_not_bitten_is_judged_by_its_norms(starts, norms, max_norm, causes):
    case = holding(*starts)
    for rank, norm in enumerate(norms):
        mesh = frozenset({0, 1} if norm is None else ())
        case.fsdp.saw(Clipped(1, frozenset(NAMES), True, max_norm, norm, mesh, None), rank=rank)
    assert [each.cause for each in case.report().findings] == causes


@pytest.mark.parametrize(
    ("starts", "groups", "causes"),
    [
        pytest.param((0, 4), [], ["local-overflow"], id="not shared"),
        pytest.param((0, 0), [], [], id="replicas"),
        pytest.param((0, 4, 0, 4), [(0, 1), (2, 3)], [], id="among the shards"),
        pytest.param((0, 4, 0, 4), [(0, 2), (1, 3)], ["local-overflow"], id="among the replicas"),
        pytest.param((0, 4, 8, 12), [(0, 1), (2, 3), (0, 2), (1, 3)], [], id="over a mesh"),
    ],
)
def test_a_flag_of_overflow_must_reach_every_shard(starts, groups, causes):
    case = holding(*starts)
    for rank in range(len(starts)):
        own = frozenset(group for group in groups if rank in group)
        case.fsdp.saw(OverflowChecked("GradScaler", frozenset(NAMES), own, None), rank=rank)
    assert [each.cause for each in case.report().findings] == causes
