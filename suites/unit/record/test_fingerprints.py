"""The fingerprints of a tensor's shards add up to that of the tensor."""

import pytest
import torch

from shardcheck.data.fingerprints import joined
from shardcheck.data.topology import Region
from shardcheck.record.fingerprints import fingerprint

SHAPE = (7, 5, 3)
WHOLE = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


def boxes(dimension):
    start = [0, 0, 0]
    for part in WHOLE.chunk(3, dimension):
        yield fingerprint(part, SHAPE, Region(tuple(start), tuple(part.shape)))
        start[dimension] += part.shape[dimension]


def runs(order):
    flat = (WHOLE.permute(order) if order else WHOLE).reshape(-1)
    for start, end in ((0, 40), (40, 40), (40, 105)):
        region = Region((start,), (end - start,), flat=True, order=order)
        yield fingerprint(flat[start:end], SHAPE, region)


@pytest.mark.parametrize("parts", [[*boxes(0)], [*boxes(1)], [*runs(None)], [*runs((0, 2, 1))]])
def test_shards_and_their_replicas_make_up_the_whole(parts):
    assert joined(parts + parts).is_copy_of(fingerprint(WHOLE))
    assert not joined(parts[:-1]).is_whole


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_is_a_copy(dtype):
    assert fingerprint(WHOLE.to(dtype)).is_copy_of(fingerprint(WHOLE))
    assert not fingerprint((1.1 * WHOLE).to(dtype)).is_copy_of(fingerprint(WHOLE))


@pytest.mark.parametrize("index", range(0, 105, 13))
def test_one_other_element_makes_it_no_copy(index):
    changed = WHOLE.clone()
    changed.view(-1)[index] += 1e-2
    assert not fingerprint(changed).is_copy_of(fingerprint(WHOLE))


def test_rows_in_another_order_are_no_copy():
    assert not fingerprint(WHOLE.roll(1, 0)).is_copy_of(fingerprint(WHOLE))
