"""Finds the baselines that no test uses any more, even when only some tests run."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from shardcheck.data.finding import Location
from shardcheck.patching.user_code import relative_to_cwd
from shardcheck.pytest_plugin import baselines
from shardcheck.report.annotations import Annotation, defused

_FROM_WORKER = "shardcheck_unused"


class UnusedBaselines:
    """A file is unused only on evidence: its module is gone, its module was collected whole
    without its test, or its test passed without it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._unused: set[Path] = set()
        self._files: dict[Path, set[Path]] = {}
        """Each file, under the `path_of` their test."""
        self._modules: set[Path] = set()
        self._incomplete: set[Path] = set()
        self._collected: set[Path] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Directory):
            for file in collector.path.glob(f"{baselines.FOLDER}/*/*.json"):
                self._files.setdefault(baselines.unlabelled(file), set()).add(file)
        elif isinstance(collector, pytest.Module | pytest.Class):
            (self._modules if report.passed else self._incomplete).add(collector.path)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._files:
            self._collected.add(baselines.path_of(item))

    def pytest_collection_finish(self) -> None:
        whole = self._modules - self._incomplete if self._collects_every_test() else set()
        for owner, files in self._files.items():
            module = owner.parents[2] / f"{owner.parent.name}.py"
            if owner not in self._collected and (module in whole or not module.exists()):
                self._unused |= files

    def _collects_every_test(self) -> bool:
        config = self._config
        return not config.getoption("lf", False) and all("::" not in arg for arg in config.args)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._files and report.when == "call" and report.passed:
            owned = self._files.get(baselines.path_of(item), set())
            self._unused -= owned  # A subtest reports before its test has ended.
            self._unused |= owned - item.stash.get(baselines.USED, set())
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._unused.update(map(Path, getattr(node, "workeroutput", {}).get(_FROM_WORKER, ())))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (to_controller := getattr(self._config, "workeroutput", None)) is not None:
            to_controller[_FROM_WORKER] = list(map(str, self._unused))
        elif self._unused and self._config.getoption("shardcheck_strict"):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._unused:
            return
        terminalreporter.section("unused shardcheck baselines", yellow=True)
        for file in sorted(self._unused):
            terminalreporter.line(defused(str(relative_to_cwd(file))))
        terminalreporter.line("No test uses these any more: delete them. They fail a strict run.")

    def annotations(self) -> Iterator[Annotation]:
        for file in sorted(self._unused):
            message = f"No test uses {relative_to_cwd(file)}. Delete it."
            yield Annotation("warning", "unused baseline", message, (Location(str(file), 1),))
