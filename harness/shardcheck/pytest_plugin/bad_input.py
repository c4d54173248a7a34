"""Ends the traceback of a `BadInput` at the user's own line, without shardcheck's frames."""

from collections.abc import Generator
from typing import Any

import pytest

from shardcheck.errors import BadInput
from shardcheck.patching.user_code import OUR_FOLDER


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if bad_input := _bad_input(item.config, call):
        _drop_our_frames(bad_input)
    return (yield)


def pytest_exception_interact(
    node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any], report: pytest.CollectReport
) -> None:
    """Covers collection, where a `Scenario` at the top of a test module raises `BadInput`."""
    if isinstance(node, pytest.Collector) and (bad_input := _bad_input(node.config, call)):
        _drop_our_frames(bad_input)
        report.longrepr = node.repr_failure(bad_input)


def _bad_input(
    config: pytest.Config, call: pytest.CallInfo[Any]
) -> pytest.ExceptionInfo[BaseException] | None:
    """The call's exception, if it is a `BadInput` and --full-trace was not given."""
    is_bad_input = call.excinfo and call.excinfo.errisinstance(BadInput)
    return call.excinfo if is_bad_input and not config.getoption("fulltrace", False) else None


def _drop_our_frames(error: pytest.ExceptionInfo[BaseException]) -> None:
    last = error.tb
    while last.tb_next and not last.tb_next.tb_frame.f_code.co_filename.startswith(OUR_FOLDER):
        last = last.tb_next
    last.tb_next = error.value.__cause__ = None
    error.traceback = pytest.ExceptionInfo.from_exception(error.value).traceback
