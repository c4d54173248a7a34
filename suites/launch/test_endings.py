"""A rank that raises, dies or hangs ends the run, with its own traceback and its own words."""

import ctypes
import os
import re
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from fixtures.models import Decoder, counting, next_token_loss
from fixtures.sharding import Kit, adamw, training_step
from shardcheck import verify

KIT = Kit(version=1)
slow = pytest.mark.slow


def on_rank_1(action, at_step=1):
    def step(loop):
        if dist.get_rank() == 1 and loop.index == at_step:
            action()
        training_step(loop)

    return KIT.scenario(step=step, steps=2)


def crash_of(scenario, **options):
    report = verify(scenario, **options)
    (finding,) = report.findings
    assert (report.verdict, finding.check) == ("fail", "completes")
    # Only the warm server stays.
    assert all(not child.children() for child in psutil.Process().children() if is_server(child))
    return finding


def is_server(process):
    return "shardcheck.launch.server" in " ".join(process.cmdline())


def explode():
    raise KeyError("only here")


def test_an_exception_is_shown_from_the_users_line():
    finding = crash_of(on_rank_1(explode))
    assert (finding.rank, finding.step, finding.cause) == (1, 2, None)
    assert finding.location.line == explode.__code__.co_firstlineno + 1
    assert 'raise KeyError("only here")' in finding.traceback
    assert "harness" not in finding.traceback


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: ctypes.string_at(0), "segmentation fault"),
        (os.abort, "aborted"),
        (kill, "out of memory"),
        (lambda: os._exit(7), "exited with status 7"),
    ],
    ids=["segfault", "abort", "kill", "exit"],
)
def test_each_death_has_its_own_message(action, words):
    finding = crash_of(on_rank_1(action, at_step=0))
    assert finding.rank == 1
    assert words in finding.headline


def killed_in(function):
    def dying(*arguments):
        if dist.get_rank() == 1:
            kill()
        return function(*arguments)

    return dying


def dies_in_backward(model, batch):
    loss = next_token_loss(model, batch)
    loss.register_hook(killed_in(lambda gradient: gradient))
    return loss


def dies_in_its_step(model):
    optimizer = adamw(model)
    optimizer.register_step_post_hook(killed_in(lambda *_: None))
    return optimizer


PHASES = {
    "build": {"model": killed_in(Decoder)},
    "wrap": {"wrap": killed_in(KIT.shard)},
    "batch": {"batch": killed_in(counting)},
    "forward": {"shape": {"run": killed_in(lambda model, block, states: block(states))}},
    "backward": {"loss": dies_in_backward},
    "optimizer": {"optimizer": dies_in_its_step},
}


@pytest.mark.parametrize(
    "phase", [pytest.param(p, marks=() if p in ("build", "backward") else slow) for p in PHASES]
)
def test_a_rank_may_be_killed_at_any_phase(phase):
    assert "Rank 1 was killed" in crash_of(KIT.scenario(**PHASES[phase])).headline


def test_a_rank_that_is_merely_slow_is_no_hang():
    assert verify(on_rank_1(lambda: time.sleep(4))).ok


def stall():
    time.sleep(1000)


def test_a_rank_that_never_comes_back_is_shown_at_the_timeout():
    scenario = KIT.scenario(wrap=lambda model: stall() if dist.get_rank() else dist.barrier())
    finding = crash_of(scenario, timeout=6)
    assert (finding.rank, finding.cause) == (1, None)
    assert finding.location.line == stall.__code__.co_firstlineno + 1
    assert re.search("The barrier at .* on rank 0 waits for rank 1", finding.message)


@slow
def test_a_hang_is_found_in_a_rank_that_waits_with_the_gil_as_one_may_for_a_gpu():
    def wrap(model):
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(3), async_op=True)
            ctypes.PyDLL(None).sleep(1000)

    report = verify(KIT.scenario(wrap=wrap, step=lambda loop: None), timeout=60)
    assert "collective-mismatch" in report.causes, str(report)


def test_a_hang_names_each_ranks_collective_and_line():
    finding = crash_of(on_rank_1(lambda: dist.all_reduce(torch.ones(3))))
    assert finding.cause == "collective-mismatch"
    assert "Rank 0: all_gather" in finding.message
    assert "for the root" in finding.message
    assert "Rank 1: all_reduce of 3 elements at " in finding.message
    assert "test_endings.py:" in finding.message


def test_ranks_that_wait_in_different_groups_are_a_hang():
    def wrap(model):
        groups = dist.new_group([0, 1]), dist.new_group([0, 1])
        dist.barrier(groups[dist.get_rank()])

    finding = crash_of(KIT.scenario(wrap=wrap))
    assert finding.cause == "collective-mismatch"
    assert finding.message.count("barrier") == 2


def test_a_group_that_only_one_rank_creates_is_a_hang():
    finding = crash_of(on_rank_1(lambda: dist.new_group([0, 1])), timeout=60)
    assert finding.cause == "collective-mismatch"
    assert "Rank 1: new_group" in finding.message


@slow
def test_a_rank_may_print_gigabytes():
    def flood():
        for _ in range(2048):
            os.write(1, b"x" * (1 << 20))

    report = verify(on_rank_1(flood))
    assert report.ok
    assert len(report.output) < 1 << 20
