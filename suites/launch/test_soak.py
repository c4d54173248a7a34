"""300 scenarios under `-n 8`: no flake, and no growth in memory or open files."""

import sys

import pytest

MANY = """
import psutil, pytest
from fixtures.sharding import Kit
from shardcheck import verify
from shardcheck.launch import client

usage = []

@pytest.mark.parametrize("index", range(300))
def test_scenario(index):
    kit, is_correct = Kit(version=1 + index % 2), index % 5 > 0
    report = verify(kit.scenario(wrap=kit.shard if is_correct else lambda model: model, steps=2))
    assert report.verdict == ("pass" if is_correct else "fail"), str(report)
    lasting = psutil.Process(), psutil.Process(client._servers[False].process.pid)
    assert not lasting[1].children()
    usage.append([(each.num_fds(), each.memory_info().rss) for each in lasting])
    # The first few teach the server what to import.
    for (files, memory), (files_now, memory_now) in zip(usage[:6][-1], usage[-1]):
        assert files_now <= files
        assert memory_now - memory < 16 << 20
"""


@pytest.mark.slow
def test_300_scenarios_on_eight_workers(sandbox):
    (sandbox.folder / "test_many.py").write_text(MANY)
    output = sandbox.start(sys.executable, "-m", "pytest", "-n", 8, "-q").communicate()[0]
    assert "300 passed" in output, output
    sandbox.assert_nothing_left()
