"""The tests' baseline files: their paths, the fixture that checks one, and the unused ones."""

import os
import re
import shlex
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from shardcheck import api
from shardcheck.data.finding import Location
from shardcheck.errors import BadInput
from shardcheck.options import Workload
from shardcheck.patching.user_code import relative_to_cwd
from shardcheck.report.annotations import Annotation, defused
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario

_FOLDER = "__baselines__"
_USED = pytest.StashKey[set[Path]]()
"""The baselines that a test has checked so far."""
_FROM_WORKER = "shardcheck_unused"
"""The key under which an xdist worker sends its unused baselines to the controller."""
_LABEL_MARK = "@"
_UNSAFE = re.compile(r"[^\w.,=+\[\]-]", re.ASCII)
_LONGEST_NAME = 100


def baseline_path(item: pytest.Item, name: str | None = None) -> Path:
    """`__baselines__/MODULE/TEST.json` beside the test's module; with a name, `TEST@NAME.json`."""
    scopes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    stem = _as_file_name(".".join([*scopes, item.name]))
    label = f"{_LABEL_MARK}{_as_file_name(name)}" if name else ""
    return item.path.parent / _FOLDER / item.path.stem / f"{stem}{label}.json"


def unlabelled(path: Path) -> Path:
    """The path without its `@NAME`, which identifies the test that owns the file."""
    return path.with_stem(path.stem.partition(_LABEL_MARK)[0] or path.stem)


def _as_file_name(name: str) -> str:
    safe = _UNSAFE.sub("_", name)[:_LONGEST_NAME]
    # The checksum keeps apart names that differ only in what was dropped.
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


class BaselineCheck:
    """The value of the `shardcheck_baseline` fixture."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._used = item.stash[_USED] = set()

    def __call__(
        self,
        scenario: Scenario,
        *,
        name: str | None = None,
        memory: bool = False,
        seq_len: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Report:
        """`assert_parity`, which also compares the full-size plan with this test's baseline.

        `name` tells apart several baselines of one test. With `memory`, `seq_len` or
        `batch_size`, the baseline also has the predicted peak.
        """
        __tracebackhide__ = True

        update = self._item.config.getoption("shardcheck_update")
        gate = api.Gate(relative_to_cwd(self._claim(name)), update, self._accept_command())
        if memory or seq_len is not None or batch_size is not None:
            options["workload"] = Workload(seq_len, batch_size)
        return api.assert_parity(scenario, gate=gate, **options)

    def _claim(self, name: str | None) -> Path:
        """Marks the baseline as used by this test, and returns its path."""
        path = baseline_path(self._item, name)
        if path in self._used:
            raise BadInput(
                f"This test has already used the baseline {relative_to_cwd(path)}.",
                'give each call a name of its own, as in `name="hybrid"`.',
            )
        self._used.add(path)
        return path

    def _accept_command(self) -> str:
        """The pytest command that records this test's baselines again."""
        config = self._item.config
        file = os.path.relpath(self._item.path, config.invocation_params.dir)
        words = ["pytest", f"{file}::{self._item.nodeid.partition('::')[2]}", "--shardcheck-update"]
        if any(word.startswith("-m") for word in config.invocation_params.args):
            words += ["-m", config.getoption("markexpr")]
        if world_size := config.getoption("shardcheck_world_size"):
            words.append(f"--shardcheck-world-size={world_size}")
        return shlex.join(words)


class UnusedBaselines:
    """A plugin that lists the baselines that no test uses, even when only some tests run.

    A file counts as unused only if its test module is gone, if that module was collected in full
    and lacks its test, or if its test passed without checking the file.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._unused: set[Path] = set()
        self._files: dict[Path, set[Path]] = {}
        """The baseline files on disk, grouped by test. The key is their `unlabelled` path."""
        self._modules: set[Path] = set()
        self._incomplete: set[Path] = set()
        """The test modules of which some part failed to be collected, or was skipped."""
        self._collected: set[Path] = set()
        """The `baseline_path` of each collected test."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Directory):
            for file in collector.path.glob(f"{_FOLDER}/*/*.json"):
                self._files.setdefault(unlabelled(file), set()).add(file)
        elif isinstance(collector, pytest.Module | pytest.Class):
            modules = self._modules if report.passed else self._incomplete
            modules.add(collector.path)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._files:
            self._collected.add(baseline_path(item))

    def pytest_collection_finish(self) -> None:
        complete = self._modules - self._incomplete if self._collects_every_test() else set()
        for owner, files in self._files.items():
            module = owner.parents[2] / f"{owner.parent.name}.py"
            if owner not in self._collected and (module in complete or not module.exists()):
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
            owned = self._files.get(baseline_path(item), set())
            # A subtest reports before its test has ended, so a later report corrects the earlier.
            self._unused -= owned
            self._unused |= owned - item.stash.get(_USED, set())
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist calls this on the controller when a worker has finished."""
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
