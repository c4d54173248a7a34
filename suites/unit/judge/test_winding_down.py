"""A reference that is slow after the compared steps takes nothing from their verdict."""

import pytest

from fixtures.traces import Case
from shardcheck.data.progress import Unfinished, WindingDown
from shardcheck.judge.winding_down import settled


@pytest.mark.parametrize("has_taken_the_steps", [True, False])
def test_ranks_that_wait_for_a_late_reference_count_as_finished(has_taken_the_steps):
    case = Case()
    case.fsdp.saw(WindingDown(3))
    if has_taken_the_steps:
        case.reference.saw(WindingDown(3))
    case.fsdp.ends("stopped")
    case.reference.ends("timeout")

    fsdp = settled(case.evidence()).fsdp

    assert fsdp.finished == has_taken_the_steps
    assert (fsdp.whole.first(Unfinished) is not None) == has_taken_the_steps
