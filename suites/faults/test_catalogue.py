"""Every fault is caught and named, and its fixed twin passes.

A few entries run by default. `ci/benchmark_faults.py` runs each fault before a change lands.
"""

import pytest

from fixtures.faults import ENTRIES
from shardcheck import verify

BY_DEFAULT = {
    "divided_twice-fsdp2-Decoder",
    "head_outside_every_unit-fsdp1-GatedConvolutions",
    "optimizer_before_wrapping-fsdp2-Decoder",
    "state_dict_on_one_rank-fsdp1-Decoder",
}


def sampled():
    for entry in ENTRIES:
        marks = () if entry.id in BY_DEFAULT else pytest.mark.slow
        yield pytest.param(entry, id=entry.id, marks=marks)


@pytest.mark.parametrize("entry", list(sampled()))
def test_the_fault_is_named_and_its_fix_passes(entry):
    report = verify(entry.faulty(), steps=2)
    assert entry.is_caught(report), str(report)
    assert entry.is_named(report), str(report)
    twin = verify(entry.fixed(), steps=2)
    assert (twin.verdict, twin.findings) == ("pass", ()), str(twin)


def test_each_cause_is_shown_on_both_models():
    for cause in {entry.cause for entry in ENTRIES}:
        assert len({entry.kit.family for entry in ENTRIES if entry.cause == cause}) == 2
