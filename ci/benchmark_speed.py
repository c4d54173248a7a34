"""Times a cold command, and measures what a check costs in memory. All of it on the CPU.

    ci/venv python ci/benchmark_speed.py [launch] [memory] [tape]

The test is ci/parity.py: a tiny Llama on 2 ranks, 8 steps with FSDP and 8 without.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from functools import partial
from pathlib import Path

import parity
import psutil
import torch
import torch.distributed as dist

from shardcheck import Scenario, assert_parity
from shardcheck.record.oracle import Oracle

HERE = Path(__file__).parent
REPEATS = 3
MIB = 2**20
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


def seconds(action, repeats=REPEATS):
    def once():
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def command(*arguments):
    parts = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(parts, check=True, capture_output=True, text=True).stdout


def torchrun(repeats, size="tiny", steps=8):
    launcher = "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    return json.loads(command(*launcher, HERE / "parity.py", repeats, size, steps))


def floor(size="tiny", steps=8, repeats=REPEATS):
    """On ranks that are running already, and have run it once."""
    return statistics.median(torchrun(1 + repeats, size, steps)[1:])


def with_pytorchs_test_class():
    from pytorch_test_case import Parity

    result = unittest.TestResult()
    Parity("test_parity").run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert not result.skipped


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def launch():
    times = {
        "shardcheck, cold command": seconds(
            partial(command, "shardcheck", "verify", f"{HERE}/parity.py:scenario")
        ),
        "`shardcheck verify --model llama`, cold": seconds(
            partial(command, "shardcheck", "verify", "--model", "llama")
        ),
        "`shardcheck --help`": seconds(partial(command, "shardcheck", "--help")),
        "PyTorch's `MultiProcessTestCase`": seconds(with_pytorchs_test_class),
    }
    table(["way", "seconds"], [(name, f"{value:.2f}") for name, value in times.items()])


def measured(size, steps):
    """Seconds, and the growth of each run's largest rank."""
    with tempfile.TemporaryDirectory() as folder:
        before = {}

        def build():
            before["bytes"] = parity.peak_memory()
            return parity.build(size)

        def step(loop):
            loop.loss(loop.next_batch()).backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
            run = "plain" if type(next(loop.model.parameters())) is torch.nn.Parameter else "fsdp"
            if loop.index == steps - 1:
                Path(folder, f"{run}-{dist.get_rank()}").write_text(
                    str(parity.peak_memory() - before["bytes"])
                )

        checked = Scenario(build, parity.shard, parity.batch, parity.loss, steps=steps, step=step)
        elapsed = seconds(partial(assert_parity, checked, timeout=3600), repeats=1)
        grown = [
            max(int(f.read_text()) for f in Path(folder).glob(f"{run}-*"))
            for run in ("fsdp", "plain")
        ]
    return elapsed, *grown


def parameters_of(size):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in parity.build(size).parameters())


def memory():
    weights = 4 * parameters_of("124M")
    pairs = zip(
        ("FSDP", "reference"), torchrun(0, "124M", 3), measured("124M", 3)[1:3], strict=True
    )
    rows = [
        (run, round(bare / MIB), round(recorded / MIB), f"{(recorded - bare) / weights:.1f}x")
        for run, bare, recorded in pairs
    ]
    table(["rank", "bare, MiB", "recorded, MiB", f"added, of {weights / MIB:.0f} MiB"], rows)


def taped(size, is_on):
    """The report, the seconds, and the largest process before and after the last step."""
    with tempfile.TemporaryDirectory() as folder:
        ended = Path(folder, "ended")

        def wrap(model):
            if not is_on:
                from shardcheck.oracles.tape.taper import Taper

                Taper.before_forward = Oracle.before_forward
            return parity.shard(model)

        def step(loop):
            loop.loss(loop.next_batch()).backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
            if loop.index == 1 and type(next(loop.model.parameters())) is not torch.nn.Parameter:
                Path(folder, f"rank-{dist.get_rank()}").write_text(str(parity.peak_memory()))
                ended.touch()

        build = partial(parity.build, size)
        checked = Scenario(build, wrap, parity.batch, parity.loss, steps=2, step=step)
        with ReplayMemory(ended) as replay:
            start = time.perf_counter()
            report = assert_parity(checked, timeout=3600)
            elapsed = time.perf_counter() - start
        rank = max(int(file.read_text()) for file in Path(folder).glob("rank-*"))
    return report, elapsed, rank, replay.peak


class ReplayMemory(threading.Thread):
    """The replay is the only process that starts after the ranks' last step."""

    def __init__(self, ended):
        super().__init__()
        self.peak, self._ended, self._done = 0, ended, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._ended.exists() and not self._done.wait(0.01):
            earlier = set(psutil.Process().children(recursive=True))
        while not self._done.wait(0.02):
            for process in set(psutil.Process().children(recursive=True)) - earlier:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.peak = max(self.peak, process.memory_info().rss)


def tape():
    assert_parity(parity.scenario())
    rows = []
    for name in ("1M", "10M", "124M"):
        (bare, bare_time, bare_rank, _), (report, elapsed, rank, replay) = (
            taped(name, is_on) for is_on in (False, True)
        )
        assert (bare.taped_steps, report.checks["true-gradient"]) == (0, "pass")
        assert report.exact
        assert report.fsdp_loss == bare.fsdp_loss
        sizes = (round(each / MIB) for each in (bare_rank, rank, replay))
        times = f"{bare_time:.1f}", f"{elapsed:.1f}"
        rows.append((f"{parameters_of(name):,}", report.taped_steps, *times, *sizes))
    header = ["parameters", "steps taped", "seconds without", "with"]
    table([*header, "an FSDP rank without, MiB", "with", "the replay, MiB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (launch, memory, tape)}
    for name in sys.argv[1:] or parts:
        parts[name]()
