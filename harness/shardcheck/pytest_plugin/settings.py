"""Turns the `--shardcheck-*` options and the markers into the defaults of `verify`."""

import functools
from collections.abc import Generator
from dataclasses import fields, replace
from typing import Any

import pytest

from shardcheck import api
from shardcheck.errors import BadInput
from shardcheck.options import Options

_NAMES = tuple(field.name for field in fields(Options))
GPU_MARKER = "gpu: needs a GPU; skips without one, but fails under --shardcheck-device=cuda"
OPTIONS_MARKER = f"shardcheck({', '.join(_NAMES)}): the defaults of shardcheck.verify in this test"


class VerifyDefaults:
    """A plugin that sets `api.defaults` for each test, and skips `gpu` tests without a GPU.

    A keyword of `verify` wins over a marker, and a marker over a command-line option.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # Some options describe one job, and so have a marker keyword but no flag.
        given = {name: config.getoption(f"shardcheck_{name}", None) for name in _NAMES}
        self._options = Options(**{k: v for k, v in given.items() if v is not None})
        self._before = api.defaults

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", GPU_MARKER)
        config.addinivalue_line("markers", OPTIONS_MARKER)
        api.defaults = self._options

    def pytest_unconfigure(self) -> None:
        api.defaults = self._before

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        """Restores the defaults after each test, since its markers may have changed them."""
        before = api.defaults
        try:
            return (yield)
        finally:
            api.defaults = before

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        needs_gpu = item.get_closest_marker("gpu") and self._owns_gpu_marker()
        if needs_gpu and (reason := self._reason_to_skip()):
            # Unlike pytest.skip(), a marker is reported at the test's own line.
            item.add_marker(pytest.mark.skip(reason=reason))
            return
        try:
            chosen = ({"device": "cuda"} if needs_gpu else {}) | _marked(item)
            api.defaults = _overridden(api.defaults, chosen)
        except BadInput as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def _owns_gpu_marker(self) -> bool:
        """False if the project registers its own `gpu` marker, which may mean something else."""
        lines = set(self._config.getini("markers")) - {GPU_MARKER}
        return all(line.partition(":")[0].partition("(")[0].strip() != "gpu" for line in lines)

    def _reason_to_skip(self) -> str | None:
        """Why a `gpu` test is skipped, or None. Fails the test if the flags demand a GPU."""
        options = self._options
        if options.device == "cpu":
            return "needs a GPU, and --shardcheck-device is cpu"
        if _has_gpu():
            return None
        if options.device == "cuda" or options.backend == "nccl":
            flag = "device=cuda" if options.device == "cuda" else "backend=nccl"
            pytest.fail(f"--shardcheck-{flag} needs a GPU, and torch finds none.", pytrace=False)
        return "needs a GPU, and torch finds none"


def _marked(item: pytest.Item) -> dict[str, Any]:
    """The keywords of the test's `shardcheck` markers. The closest marker wins."""
    chosen: dict[str, Any] = {}
    for marker in item.iter_markers("shardcheck"):
        unknown = [name for name in marker.kwargs if name not in _NAMES]
        if wrong := [*marker.args, *unknown]:
            raise BadInput(
                f"The shardcheck marker does not take {wrong[0]!r}.",
                f"give it keywords from {', '.join(_NAMES)}.",
            )
        chosen = {**marker.kwargs, **chosen}
    return chosen


def _overridden(options: Options, chosen: dict[str, Any]) -> Options:
    # A test that is marked for the CPU also runs in a session that asks for NCCL.
    if chosen.get("device") == "cpu":
        chosen = {"backend": "gloo", **chosen}
    return replace(options, **chosen)


@functools.cache
def _has_gpu() -> bool:
    """Asks the warm server, so that pytest's own process imports no torch."""
    return api.run_job(api.jobs.CountGpusJob()) > 0
