from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

# pytester forgets the modules that a test imports, and jobs could then no longer be pickled.
import shardcheck.launch.client  # noqa: F401
from fixtures.versions import has
from shardcheck.cli.main import execute

pytest_plugins = ["pytester"]

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def outside_a_workflow(monkeypatch):
    """The faults that the tests cause on purpose are not annotations for our own CI."""
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


@pytest.fixture
def cli(capsys):
    """The command line, in this process and so on its warm server."""

    def run(*arguments):
        capsys.readouterr()
        exit_code = execute([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(exit_code=exit_code, stdout=stdout, stderr=stderr)

    return run


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skipped_if_transformers_is_too_old((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skipped_if_transformers_is_too_old((yield))


def skipped_if_transformers_is_too_old(report):
    """Many tests use `--model` on their way, which refuses the oldest supported transformers."""
    if report.failed and has("transformers<4.57") and "--model needs" in report.longreprtext:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, None, "Skipped: --model needs transformers>=4.57")
    return report
