"""Prints the speed targets, as ratios from one run, with every default check on.

    ci/venv python ci/benchmark_targets.py

It takes about 6 minutes on two cores, which must be otherwise idle.
"""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import parity
import torch.distributed as dist
from benchmark_speed import MIB, REPEATS, command, floor, measured, seconds, table, torchrun

from shardcheck import api, assert_parity

TRAINER = Path(__file__).parent.parent / "fixtures" / "scripts" / "timed_trainer.py"


class InFreshForks:
    """The floor's test in forks of the warm server, with nothing recorded or compared."""

    warm = ()

    def run(self):
        with tempfile.TemporaryDirectory() as folder:
            ranks = []
            for rank in range(2):
                if (pid := os.fork()) == 0:
                    store = dist.FileStore(f"{folder}/store", 2)
                    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
                    parity.parity()
                    os._exit(0)
                ranks.append(pid)
            assert [os.waitpid(pid, 0)[1] for pid in ranks] == [0, 0]


def a_scenario():
    assert_parity(parity.scenario())
    warm = seconds(partial(assert_parity, parity.scenario()), 5 * REPEATS)
    fresh, bare = seconds(partial(torchrun, 1)), floor(repeats=5 * REPEATS)
    forked = seconds(partial(api.run_job, InFreshForks()), 5 * REPEATS)
    yield (
        "a warm scenario against a fresh `torchrun`",
        warm,
        fresh,
        faster(warm, fresh),
        "12x faster",
    )
    yield "the same against the floor", warm, bare, times(warm, bare), "1.75x"
    yield (
        "the floor's own test in fresh forks, against the floor",
        forked,
        bare,
        times(forked, bare),
        "",
    )


def a_large_model():
    checked, bare = measured("124M", 4)[0], floor("124M", 4, 1)
    yield "124M parameters against the floor, 4 steps", checked, bare, times(checked, bare), "1.5x"


def under_watch(script):
    """From saving the script to the next verdict."""
    line = [sys.executable, "-m", "shardcheck", "run", "--watch", script]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:

        def check():
            output = ""
            while not (line := run.stdout.readline()).startswith("Watching"):
                assert line, output
                output += line
            assert "\nPASS" in output, output

        def edit_and_check():
            script.write_text(script.read_text() + "\n")
            check()

        check()
        time.sleep(5)  # An edit takes a moment.
        second = seconds(edit_and_check, repeats=1)
        run.send_signal(signal.SIGINT)
    return second


def a_script():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        script = Path(shutil.copy(TRAINER, folder))
        launcher = "torch.distributed.run", "--standalone", "--nproc-per-node", 2
        # In turns, since a machine's speed drifts.
        rounds = [
            (
                seconds(partial(command, *launcher, script, "--ddp"), repeats=1),
                seconds(partial(command, "shardcheck", "run", script), repeats=1),
                under_watch(script),
            )
            for _ in range(REPEATS)
        ]
        own, cold, second = map(statistics.median, zip(*rounds, strict=True))
        os.chdir(TRAINER.parent)
    yield (
        "a cold `run` of a Trainer script against `torchrun`",
        cold,
        own,
        times(cold, own),
        "1.25x",
    )
    yield (
        "a second check under `--watch` against that",
        second,
        cold,
        faster(second, cold),
        "3x faster",
    )


def ten_times():
    small, long = measured("tiny", 8), measured("tiny", 80)
    yield "80 steps against 8", long[0], small[0], times(long[0], small[0]), "10x"
    grown = [f"{max(each[1:3]) / MIB:.0f} MiB" for each in (long, small)]
    yield "the same, in the growth of a rank", *grown, times(max(long[1:3]), max(small[1:3])), "1x"
    for what, less, more in (("parameters", "1M", "10M"), ("tensors", "tiny", "deep")):
        large, base = measured(more, 4)[0], measured(less, 4)[0]
        yield f"ten times the {what}, 4 steps", large, base, times(large, base), "10x"


def times(ours, theirs):
    return f"{ours / theirs:.2f}x"


def faster(ours, theirs):
    return f"{theirs / ours:.1f}x faster"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (a_scenario, a_large_model, a_script, ten_times)}
    rows = [row for name in sys.argv[1:] or parts for row in parts[name]()]
    cells = [[f"{each:.2f} s" if isinstance(each, float) else each for each in row] for row in rows]
    table(["", "measured", "against", "ratio", "target"], cells)
