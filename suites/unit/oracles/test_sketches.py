"""A sketch shows any difference, and those of shards add up to that of the whole."""

import math

import torch

from shardcheck.data.topology import Region
from shardcheck.judge.origin.stretches import distances
from shardcheck.oracles.trail.sketches import shard_sketch, sketch

WHOLE = torch.randn(300, 61, generator=torch.Generator().manual_seed(0))


class Rows:
    shape = tuple(WHOLE.shape)

    def __init__(self, start, stop):
        self.region = Region((start, 0), (stop - start, 61))
        self.shard = shard_sketch(self, WHOLE[start:stop])


def test_one_wrong_element_shows_at_its_size():
    other = WHOLE.clone()
    other[123, 45] += 0.5

    assert math.isclose(sketch(other).distance(sketch(WHOLE)), 0.5, rel_tol=1e-5)
    assert sketch(other).differs(sketch(WHOLE))
    assert not sketch(WHOLE * (1 + 1e-7)).differs(sketch(WHOLE))


def test_rows_in_another_order_differ():
    assert sketch(WHOLE.flip(0)).differs(sketch(WHOLE))


def test_shards_are_compared_only_if_they_cover_the_tensor():
    whole, parts = {"w": Rows(0, 300).shard}, [Rows(0, 100), Rows(100, 300), Rows(300, 300)]

    assert distances([{"w": each.shard} for each in parts], whole)["w"][0] < 1e-9
    assert distances([{"w": parts[0].shard}], whole) == {}


def test_it_leaves_the_memory_free_to_be_resized():
    tensor = torch.ones(4)
    sketch(tensor)
    tensor.untyped_storage().resize_(0)

    assert sketch(tensor) is None
