"""However the command ends, it leaves no process, no temporary file and no half-written report."""

import contextlib
import json
import os
import resource
import signal
import sys
from functools import partial

import psutil
import pytest

from fixtures.processes import ROOT, SHARDCHECK, wait_until

ENDLESS = f"{ROOT}/fixtures/endless.py:plain"
slow = pytest.mark.slow


def training(sandbox):
    (sandbox.folder / "report.json").write_text("earlier")
    # A shell's background job, which these tests may be, passes on that it ignores Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = sandbox.start(*SHARDCHECK, "verify", ENDLESS, "--json=report.json", preexec_fn=heed)
    wait_until(lambda: len(list(sandbox.folder.glob("training-*"))) == 4 or command.poll())
    return command


def ended(sandbox, command):
    output = command.communicate(timeout=120)[0]
    sandbox.assert_nothing_left()
    assert "Traceback" not in output
    return output


@slow
def test_ctrl_c(sandbox):
    command = training(sandbox)
    os.killpg(command.pid, signal.SIGINT)
    assert "Interrupted" in ended(sandbox, command)
    assert command.returncode == 130
    assert (sandbox.folder / "report.json").read_text() == "earlier"


@slow
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM])
def test_the_command_is_killed(sandbox, sign):
    command = training(sandbox)
    command.send_signal(sign)
    ended(sandbox, command)
    assert (sandbox.folder / "report.json").read_text() == "earlier"


@slow
def test_every_process_gets_sigterm_as_when_a_runner_cancels(sandbox):
    command = training(sandbox)
    for process in sandbox.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    ended(sandbox, command)


@slow
def test_the_job_that_watches_the_ranks_is_killed(sandbox):
    command = training(sandbox)
    (server,) = psutil.Process(command.pid).children()
    server.children()[0].kill()
    assert "was killed" in ended(sandbox, command)
    assert command.returncode == 2


@slow
def test_the_warm_server_is_killed_during_a_run(sandbox):
    command = sandbox.start(*SHARDCHECK, "verify", ENDLESS, "--steps", 40)
    wait_until(lambda: any(sandbox.folder.glob("training-*")))
    psutil.Process(command.pid).children()[0].kill()
    assert "PASS" in ended(sandbox, command)


def with_no_room():
    """Every write to a file fails, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))


@slow
def test_a_full_disk_is_named(sandbox):
    (sandbox.folder / "report.json").write_text("earlier")
    arguments = "verify", ENDLESS, "--steps", 1, "--json", "report.json"
    command = sandbox.start(*SHARDCHECK, *arguments, preexec_fn=with_no_room)
    assert "free some space" in ended(sandbox, command)
    assert command.returncode == 2
    assert (sandbox.folder / "report.json").read_text() == "earlier"


@slow
def test_a_tiny_dev_shm_is_enough(sandbox):
    shrink = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    shrink += ['mount -t tmpfs -o size=4k none /dev/shm && exec "$@"', "sh"]
    if sys.platform != "linux" or sandbox.start(*shrink, "true").wait():
        pytest.skip("needs a mount namespace of its own")
    command = sandbox.start(*shrink, *SHARDCHECK, "verify", ENDLESS, "--steps", 2)
    assert "PASS" in ended(sandbox, command)


@slow
def test_verify_works_at_a_scripts_top_level(sandbox):
    script = sandbox.folder / "top level.py"
    script.write_text(
        "import json, shardcheck\nfrom fixtures.sharding import Kit\n"
        "scenario = Kit().scenario(wrap=lambda model: Kit().shard(model))\n"
        "report = shardcheck.verify(scenario, steps=1)\n"
        "print(json.dumps(report.to_dict()))\n"
    )
    assert json.loads(ended(sandbox, sandbox.start(sys.executable, script)))["verdict"] == "pass"
