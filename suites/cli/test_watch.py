"""`--watch` checks again after each edit, from clean state, and Ctrl-C leaves nothing behind."""

import os
import shutil
import signal
from functools import partial

import pytest

from fixtures.processes import SHARDCHECK, Sandbox
from fixtures.scripts import FOLDER

SCRIPT = """\
import importlib
import toy

toy.start()
toy.train(importlib.import_module("parts.wrapping").wrap(toy.Model()), steps=2)
"""
SCENARIO = """\
import toy
from parts.wrapping import wrap
from shardcheck import Scenario

tiny = Scenario(toy.Model, wrap, lambda _: next(toy.batches()), toy.loss_of, steps=1)
"""
RIGHT, WRONG = "from toy import fsdp2 as wrap\n", "wrap = lambda model: model\n"


@pytest.fixture
def sandbox(tmp_path):
    shutil.copy(FOLDER / "toy.py", tmp_path)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/wrapping.py").write_text(WRONG)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "scenarios.py").write_text(SCENARIO)
    yield (sandbox := Sandbox(tmp_path))
    sandbox.close()


def next_check(command):
    lines = []
    for line in command.stdout:
        if line.startswith("Watching for changes"):
            return "".join(lines)
        lines.append(line)
    raise AssertionError("".join(lines))


@pytest.mark.parametrize(
    "line",
    [["run", "train.py"], pytest.param(["verify", "scenarios.py:tiny"], marks=pytest.mark.slow)],
)
def test_each_edit_gets_a_verdict(sandbox, line):
    # A shell's background job, which these tests may be, passes on that it ignores Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    flags = ["--watch", "--json", "report.json"]
    command = sandbox.start(*SHARDCHECK, line[0], *flags, line[1], preexec_fn=heed)
    module, main = sandbox.folder / "parts/wrapping.py", sandbox.folder / line[1].split(":")[0]
    assert "not-sharded" in next_check(command)

    source = main.read_text()
    main.write_text("def (")
    assert "Error: " in next_check(command)

    module.write_text(RIGHT)
    (saved := main.with_suffix(".tmp")).write_text(source)
    saved.replace(main)
    while "PASS" not in (output := next_check(command)):  # Two edits may be seen one by one.
        assert "Error: " in output

    module.write_text(WRONG)
    while "not-sharded" not in (output := next_check(command)):
        assert "PASS" in output

    os.killpg(command.pid, signal.SIGINT)
    assert "Traceback" not in command.communicate(timeout=120)[0]
    assert command.returncode == 130
    sandbox.assert_nothing_left()


def test_a_script_that_does_not_exist_is_not_watched(cli):
    result = cli("run", "--watch", "missing.py")

    assert (result.exit_code, "There is no script" in result.stderr) == (2, True)


def test_timings_say_where_the_time_went(cli):
    script = FOLDER / "origin_faults.py", "scales_its_input_by_a_shard", "--fixed"
    result = cli("run", "--timings", "--steps", 2, *script)

    phases = [line.partition(" s ")[2].strip() for line in result.stderr.splitlines()]
    wanted = ["starting the program", "training with and without FSDP", "winding down", "in all"]
    assert [phase for phase in phases if phase in wanted] == wanted
    assert "in shardcheck's recording" in result.stderr
