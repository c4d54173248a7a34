"""The rules about data on layouts of ranks that are costly to launch."""

import random
from array import array

import pytest

from fixtures.traces import FAULT_LINE, Case
from shardcheck.data.samples import CallSite, Contents, DrawnBeforeLoading, Epoch, Noise, Sampling

SIZE = 96


def reading(*orders, ways=None, **changes):
    case = Case(ranks=len(orders), script=True)
    case.reference._saw(DrawnBeforeLoading(0))
    sampling = Sampling(SIZE, 0, ways or len(orders), repeats=False, shuffles=True)
    for rank, order in enumerate(orders):
        known = {"is_whole": True, "sampling": sampling, "contents": Contents(1, False)} | changes
        case.fsdp._saw(Epoch(0, FAULT_LINE, 4, False, array("q", order).tobytes(), **known), rank)
    return case


def part(index, ways, seed=0):
    return random.Random(seed).sample(range(SIZE), SIZE)[index::ways]


def test_only_the_ranks_of_one_model_may_share_their_samples():
    orders = part(0, 2), part(0, 2), part(1, 2), part(1, 2)
    right, wrong = reading(*orders, ways=2), reading(*orders, ways=2)
    right.on_the_tape(models=((0, 1), (2, 3)))
    wrong.on_the_tape(models=((0, 2), (1, 3)))

    assert right.is_clean()
    assert wrong.finding().headline == "Ranks 0 and 1 train on the same samples"


def test_ranks_that_exchange_tokens_of_their_own_batches_must_not_overlap():
    right, wrong = reading(part(0, 2), part(1, 2)), reading(part(0, 2), part(1, 2, seed=1))
    for case in (right, wrong):
        case.on_the_tape(models=((0, 1),))

    assert right.is_clean()
    assert wrong.finding().cause == "repeated-samples"


def test_a_sampler_over_all_ranks_drops_samples_if_two_share_each_part():
    case = reading(part(0, 4), part(0, 4), part(1, 4), part(1, 4))
    case.on_the_tape(models=((0, 1), (2, 3)))

    assert case.finding().headline == "An epoch trains on only 48 of the 96 samples"


def test_padding_may_lie_anywhere_in_the_epoch():
    assert reading([90, 91, *range(48)], [*range(48, 96), 0, 1]).is_clean()


def test_repeated_augmentation_is_meant():
    thrice = [index for index in part(0, 1) for _ in range(3)][:SIZE]
    assert reading(*(thrice[rank::4] for rank in range(4))).is_clean()


@pytest.mark.parametrize("seed", range(20))
def test_sampling_with_replacement_overlaps_by_chance(seed):
    generator = random.Random(seed)
    assert reading(*(generator.choices(range(SIZE), k=48) for _ in range(4)), ways=1).is_clean()


def test_equal_batches_are_one_finding():
    case = reading(part(0, 2), part(0, 2))
    case.fsdp.change(inputs=7)
    for digest in range(3):
        case.reference._saw(Noise(CallSite(FAULT_LINE, 0), 64, digest))

    assert case.finding().cause == "same-batches"
    assert case.report().checks["data"] == "skipped"


def test_a_dataset_that_could_not_be_read_is_no_pass():
    assert reading(part(0, 2), part(1, 2), contents=None).report().checks["data"] == "skipped"
