"""No false alarm, and no warning either. `ci/benchmark_faults.py` runs the slow ones too."""

import pytest

from fixtures.correct import SET_UPS
from fixtures.sharding import Kit
from shardcheck import verify

BY_DEFAULT = {
    "accumulation_without_sync_in_bf16-fsdp1",
    "clipping-fsdp1",
    "evaluation_between_steps-fsdp2",
    "tie_through_meta_initialisation-fsdp2",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in BY_DEFAULT else pytest.mark.slow) for n in SET_UPS]
)
def test_it_passes_without_a_warning(name):
    build, version = SET_UPS[name]
    report = verify(build(Kit(version=version)), steps=3)
    assert (report.verdict, report.findings) == ("pass", ()), str(report)
    assert set(report.checks.values()) == {"pass"}
