"""Repeated layers are written as one name, and nothing is lost by it."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardcheck.data.names import Folder

EVERYTHING = [f"layers.{layer}.experts.{expert}" for layer in range(12) for expert in range(3)]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (range(12), "layers.*"),
        ([10], "layers.10"),
        ([0, 1, 2, 3, 7, 10, 11], "layers.{0-3,7,10-11}"),
    ],
)
def test_a_star_stands_only_for_all_indices(layers, expected):
    folder = Folder(f"layers.{layer}" for layer in range(12))
    assert folder.fold(f"layers.{layer}" for layer in layers) == {expected: len(layers)}


def test_a_digit_inside_a_name_is_no_index():
    assert list(Folder(["fc1", "fc2"]).fold(["fc1", "fc2"])) == ["fc1", "fc2"]


def unfolded(name):
    if "*" in name:
        return EVERYTHING
    columns = [
        [
            str(index)
            for run in re.findall(r"[\d-]+", part)
            for index in range(int(run.split("-")[0]), int(run.split("-")[-1]) + 1)
        ]
        or [part]
        for part in name.split(".")
    ]
    return [".".join(parts) for parts in itertools.product(*columns)]


@settings(deadline=None)
@given(st.sets(st.sampled_from(EVERYTHING)))
def test_folded_names_stand_for_each_name_once(names):
    folded = Folder(EVERYTHING).fold(names)
    assert sorted(name for each in folded for name in unfolded(each)) == sorted(names)
    assert all(count == len(unfolded(each)) for each, count in folded.items())
