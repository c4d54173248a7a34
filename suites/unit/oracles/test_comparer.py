"""Shards are compared with whole tensors, and put together again, on a real gloo group."""

import math

import numpy as np
import pytest
import torch

from fixtures.gloo_ranks import Ranks
from shardcheck.data.topology import Region
from shardcheck.oracles.reference.comparer import Measure, Sums

WEIGHT = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
WHOLE = Region((0, 0), (4, 3))
TOP, BOTTOM = Region((0, 0), (2, 3)), Region((2, 0), (2, 3))
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def run_of(start, size, order=None):
    return Region((start,), (size,), flat=True, order=order)


# For each way to split WEIGHT over four ranks: the regions, and their shards cut out by hand.
SPLITS = {
    "rows": [(Region((row, 0), (1, 3)), WEIGHT[row : row + 1]) for row in range(4)],
    "boxes": [
        (Region((0, 0), (2, 2)), WEIGHT[:2, :2]),
        (Region((0, 2), (2, 1)), WEIGHT[:2, 2:]),
        (Region((2, 0), (2, 2)), WEIGHT[2:, :2]),
        (Region((2, 2), (2, 1)), WEIGHT[2:, 2:]),
    ],
    "flat runs, one of them empty": [
        (run_of(start, size), WEIGHT.ravel()[start : start + size])
        for start, size in [(0, 5), (5, 5), (10, 2), (0, 0)]
    ],
    "flat runs of the transpose": [
        (run_of(start, 3, order=(1, 0)), WEIGHT.T.ravel()[start : start + 3])
        for start in range(0, 12, 3)
    ],
    "two replicas of two shards": [(TOP, WEIGHT[:2]), (BOTTOM, WEIGHT[2:])] * 2,
    "four replicas": [(WHOLE, WEIGHT)] * 4,
}
each_split = pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS.keys())


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    with Ranks(1, tmp_path_factory.mktemp("one")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("four")) as ranks:
        yield ranks


def by_rank(split):
    return [{"w": region} for region, _ in split], [{"w": shard} for _, shard in split]


def measured(ranks, theirs, ours, region=WHOLE):
    (measures,) = ranks.measure([{"w": region}], [{"w": theirs}], {"w": ours}, {"w": region.size})
    return measures["w"]


def difference(measure, ours=WEIGHT):
    norm = float(np.linalg.norm(ours.astype(np.complex128)))
    return measure.difference(norm, tolerance=0.5, size=norm)


def changed(value):
    copy = WEIGHT.copy()
    copy[3, 2] = value
    return copy


def test_a_region_is_a_view_of_a_box_or_a_run_or_a_scalar():
    whole, scalar = np.zeros((2, 3)), np.zeros(())
    Region((1, 1), (1, 2)).of(whole)[...] = 1
    run_of(2, 2).of(whole)[...] = 2
    Region((), ()).of(scalar)[...] = 3
    assert (whole.tolist(), scalar) == ([[0, 0, 2], [2, 1, 1]], 3)


def test_a_run_follows_the_order_of_the_dimensions_in_memory():
    region, in_memory = run_of(5, 7, order=(1, 2, 0)), CUBE.transpose(1, 2, 0).ravel()
    assert region.of(CUBE).tolist() == in_memory[5:12].tolist()
    whole = region.shaped(in_memory, CUBE.shape)
    assert np.array_equal(whole, CUBE)
    assert np.shares_memory(region.of(whole), in_memory)


def test_equal_tensors_are_identical(one):
    measure = measured(one, WEIGHT, WEIGHT)
    assert (measure.exists, measure.is_identical, measure.is_finite) == (True, True, True)


def test_the_last_bit_of_one_element_is_seen(one):
    measure = measured(one, changed(np.nextafter(np.float32(12), np.float32(13))), WEIGHT)
    assert (measure.is_identical, difference(measure).distance) == (False, 2**-20)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_difference_whose_square_fp32_cannot_hold_is_measured(one, scale):
    ours = WEIGHT * np.float32(scale)
    found = difference(measured(one, 2 * ours, ours), ours)
    assert found.distance / scale == pytest.approx(np.linalg.norm(WEIGHT))


def test_a_difference_is_split_into_a_multiple_and_a_rest(one):
    perpendicular = np.zeros_like(WEIGHT)
    perpendicular[0, :2] = 2, -1
    found = difference(measured(one, 0.5 * WEIGHT + perpendicular, WEIGHT))
    assert (found.ratio, found.residual) == pytest.approx((0.5, math.sqrt(5)))
    assert found.distance == pytest.approx(np.linalg.norm(perpendicular - 0.5 * WEIGHT))


def test_the_imaginary_part_counts(one):
    ours = WEIGHT.astype(np.complex64)
    assert difference(measured(one, ours + 1j, ours)).distance == pytest.approx(math.sqrt(12))


def test_a_scalar_is_compared(one):
    ours = np.array(2.0)
    found = difference(measured(one, np.array(5.0), ours, Region((), ())), ours)
    assert (found.distance, found.ratio) == (3, 2.5)


def test_a_gradient_that_only_the_reference_has_is_off_by_all_of_it(one):
    measure = measured(one, None, WEIGHT)
    assert (measure.exists, measure.is_identical) == (False, False)
    assert difference(measure).distance == pytest.approx(np.linalg.norm(WEIGHT))
    assert difference(measure).ratio == pytest.approx(0)


def test_a_gradient_that_the_reference_lacks_is_off_by_all_of_it(one):
    found = difference(measured(one, WEIGHT, None), np.zeros(1))
    assert (found.distance, found.residual) == pytest.approx((np.linalg.norm(WEIGHT),) * 2)


@pytest.mark.parametrize(("theirs", "exists"), [(None, False), (np.zeros_like(WEIGHT), True)])
def test_no_gradient_equals_no_gradient_and_also_zeros(one, theirs, exists):
    measure = measured(one, theirs, None)
    assert (measure.is_identical, measure.exists) == (True, exists)


@pytest.mark.parametrize(
    ("theirs", "ours", "is_finite"),
    [
        (math.nan, 12, False),
        (math.inf, 12, False),
        (12, math.nan, True),
        (math.nan, math.nan, False),
    ],
)
def test_an_element_that_is_not_finite_is_never_rounding(one, theirs, ours, is_finite):
    measure = measured(one, changed(theirs), changed(ours))
    found = measure.difference(1.0, tolerance=math.inf, size=1.0)
    assert (measure.is_identical, measure.is_finite, found.is_noise) == (False, is_finite, False)


@pytest.mark.parametrize(("tolerance", "is_noise"), [(3.0, True), (2.99, False), (0.0, False)])
def test_a_distance_is_noise_up_to_the_tolerance(tolerance, is_noise):
    sums = Sums(numel=12, holders=1, squared=9.0)
    found = Measure(sums, replicas=1).difference(1.0, tolerance, 1.0)
    assert (found.distance, found.is_noise, found.in_tolerances <= 1) == (3, is_noise, is_noise)


@pytest.mark.parametrize(
    ("regions", "shards", "ours"),
    [
        pytest.param({"w": TOP}, {"w": WEIGHT[:2]}, WEIGHT, id="only a part"),
        pytest.param({"w": WHOLE}, {}, WEIGHT, id="not sent"),
        pytest.param({}, {"w": WEIGHT}, WEIGHT, id="no region"),
        pytest.param({"w": WHOLE}, {"w": WEIGHT}, WEIGHT[:3], id="another shape"),
    ],
)
def test_a_tensor_that_was_not_seen_whole_does_not_count_as_compared(one, regions, shards, ours):
    assert one.measure([regions], [shards], {"w": ours}) == [{}]


@each_split
def test_the_shards_of_an_equal_tensor_are_identical_on_every_rank(four, split):
    results = four.measure(*by_rank(split), {"w": WEIGHT})
    assert [measures["w"].is_identical for measures in results] == [True] * 4


@each_split
def test_every_rank_learns_the_distance_however_the_tensor_is_split(four, split):
    results = four.measure(*by_rank(split), {"w": changed(15)})
    assert [difference(measures["w"]).distance for measures in results] == [3] * 4


def test_a_difference_in_the_last_replica_alone_is_seen(four):
    regions, shards = by_rank(SPLITS["two replicas of two shards"])
    shards[3] = {"w": changed(14)[2:]}
    measures, *_ = four.measure(regions, shards, {"w": WEIGHT})
    assert difference(measures["w"]).distance == pytest.approx(math.sqrt(2**2 / 2))


def test_no_rank_has_a_result_if_one_has_lost_the_other_run(four):
    regions, shards = by_rank(SPLITS["four replicas"])
    shards[2] = None
    assert four.measure(regions, shards, {"w": WEIGHT}) == [None] * 4


@each_split
def test_every_rank_assembles_the_very_tensor_however_it_is_split(four, split):
    results = four.assemble(*by_rank(split), {"w": (WEIGHT.shape, torch.float32)})
    assert [adopted["w"].tolist() for adopted in results] == [WEIGHT.tolist()] * 4


def test_a_shard_without_a_gradient_is_assembled_as_zeros(four):
    regions, shards = by_rank(SPLITS["rows"])
    shards[1] = {"w": None}
    adopted, *_ = four.assemble(regions, shards, {"w": (WEIGHT.shape, torch.float32)})
    assert adopted["w"].tolist() == [[1, 2, 3], [0, 0, 0], [7, 8, 9], [10, 11, 12]]


def test_only_the_tensors_asked_for_are_assembled_and_none_loses_a_bit(one):
    shards = {"double": WEIGHT.astype(np.float64) / 7, "single": WEIGHT / 7, "half": -WEIGHT}
    types = {"double": torch.float64, "single": torch.float32, "half": torch.bfloat16}
    targets = {name: (WEIGHT.shape, dtype) for name, dtype in types.items()}
    sent = shards | {"other": WEIGHT}
    (adopted,) = one.assemble([dict.fromkeys(sent, WHOLE)], [sent], targets)
    assert adopted.keys() == shards.keys()
    assert all(np.array_equal(adopted[name], shard) for name, shard in shards.items())
