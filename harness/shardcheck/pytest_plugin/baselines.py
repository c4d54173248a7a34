"""Where each test keeps its baselines, and the check behind `shardcheck_baseline`."""

import os
import re
import shlex
import zlib
from pathlib import Path
from typing import Any

import pytest

from shardcheck import api
from shardcheck.errors import BadInput
from shardcheck.options import Workload
from shardcheck.patching.user_code import relative_to_cwd
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario

FOLDER = "__baselines__"
USED = pytest.StashKey[set[Path]]()

_LABEL_MARK = "@"
_UNSAFE = re.compile(r"[^\w.,=+\[\]-]", re.ASCII)
_LONGEST_NAME = 100


def path_of(item: pytest.Item, name: str | None = None) -> Path:
    scopes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    stem = _as_file_name(".".join([*scopes, item.name]))
    label = f"{_LABEL_MARK}{_as_file_name(name)}" if name else ""
    return item.path.parent / FOLDER / item.path.stem / f"{stem}{label}.json"


def unlabelled(path: Path) -> Path:
    """`path_of` the test that owns this file."""
    return path.with_stem(path.stem.partition(_LABEL_MARK)[0] or path.stem)


def _as_file_name(name: str) -> str:
    safe = _UNSAFE.sub("_", name)[:_LONGEST_NAME]
    # The checksum keeps apart names that differ only in what was dropped.
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


class BaselineCheck:
    """The value of the `shardcheck_baseline` fixture."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._used = item.stash[USED] = set()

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
        """`assert_parity`, which also holds the full-size plan against this test's baseline.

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
        path = path_of(self._item, name)
        if path in self._used:
            raise BadInput(
                f"This test has already used the baseline {relative_to_cwd(path)}.",
                'give each call a name of its own, as in `name="hybrid"`.',
            )
        self._used.add(path)
        return path

    def _accept_command(self) -> str:
        config = self._item.config
        file = os.path.relpath(self._item.path, config.invocation_params.dir)
        words = ["pytest", f"{file}::{self._item.nodeid.partition('::')[2]}", "--shardcheck-update"]
        if any(word.startswith("-m") for word in config.invocation_params.args):
            words += ["-m", config.getoption("markexpr")]
        if world_size := config.getoption("shardcheck_world_size"):
            words.append(f"--shardcheck-world-size={world_size}")
        return shlex.join(words)
