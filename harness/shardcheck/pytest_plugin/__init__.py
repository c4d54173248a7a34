"""The pytest plugin. Every pytest run loads it, so nothing here may import torch."""

from typing import get_args

import pytest

from shardcheck.errors import BadInput
from shardcheck.options import Backend, Device
from shardcheck.pytest_plugin import bad_input, session_report
from shardcheck.pytest_plugin.baselines import BaselineCheck, UnusedBaselines
from shardcheck.pytest_plugin.settings import VerifyDefaults


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("shardcheck", "FSDP checks").addoption
    add("--shardcheck-backend", choices=get_args(Backend), help="nccl never falls back")
    add("--shardcheck-device", choices=get_args(Device), help="cuda never falls back, nor skips")
    add("--shardcheck-world-size", type=int, metavar="N", help="ranks, instead of a scenario's")
    add("--shardcheck-steps", type=int, metavar="N", help="steps, instead of a scenario's")
    add("--shardcheck-timeout", type=float, metavar="SECONDS", help="when a run counts as hung")
    add("--shardcheck-strict", action="store_true", help="fail on warnings and unused baselines")
    add("--shardcheck-gpu-name", metavar="NAME", help="what the GPU is called where there is none")
    add("--shardcheck-update", action="store_true", help="record the baselines of passing runs")
    for name in session_report.FORMATS:
        add(f"--shardcheck-{name}", metavar="FILE", help=f"write every run's report as {name}")


def pytest_configure(config: pytest.Config) -> None:
    try:
        unused = UnusedBaselines(config)
        plugins = [VerifyDefaults(config), bad_input, session_report, unused]
        if not hasattr(config, "workerinput"):  # Only an xdist worker has this attribute.
            plugins.append(session_report.SessionReport(config, unused))
    except BadInput as error:
        raise pytest.UsageError(f"shardcheck: {error}") from None
    for plugin in plugins:
        config.pluginmanager.register(plugin)


@pytest.fixture
def shardcheck_baseline(request: pytest.FixtureRequest) -> BaselineCheck:
    """Call it with a Scenario: asserts parity, and that the plan equals this test's baseline."""
    return BaselineCheck(request.node)
