"""No process that has initialised the CUDA driver forks, and broken GPUs are named.

The driver is a stand-in that runs nothing. Tests that need torch to call it skip on a CPU build,
unless SHARDCHECK_CUDA_BUILD is set.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from fixtures.processes import ROOT, SHARDCHECK

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
slow = pytest.mark.slow
LLAMA = "verify", "--model", "llama", "--steps", 2

TOUCHING = """\
import ctypes, os, threading
import torch
from fixtures.sharding import Kit
from shardcheck import Resume

assert "RANK" not in os.environ
ctypes.CDLL("libcuda.so.1").cuInit(0)
torch.set_default_dtype(torch.float64)
unpicklable = threading.Lock()

def wrap(model):
    assert torch.get_default_dtype() == torch.float64
    return Kit().shard(model)

scenario = Kit().scenario(wrap=lambda model: unpicklable and wrap(model), steps=2)
crashing = Kit().scenario(wrap=lambda model: ctypes.string_at(0))

def resumed():
    from shardcheck.programs.scenario import checkpoints

    built = []

    def load(loop, folder):
        assert built, "the scenario's functions no longer share their state"
        checkpoints.load(loop, folder)

    shard = lambda model: built.append(model) or Kit().shard(model)
    return Kit().scenario(wrap=shard, resume=Resume(checkpoints.save, load), steps=2)
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = ROOT / "fixtures/broken_driver.c"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        link = "-shared", "-fPIC", "-w", f"-Wl,-soname,{name}"
        subprocess.run(["cc", *link, "-o", folder / name, source], check=True)
    return folder


@pytest.fixture
def run(sandbox, libraries):
    """Returns the exit code, the output and the driver's log, once the invariant is checked."""

    def run(*command, gpus=0, version=13000, **environment):
        log = sandbox.folder / "driver.log"
        log.write_text("")
        sandbox.environment.pop("CUDA_VISIBLE_DEVICES", None)
        sandbox.environment.update(environment, LD_LIBRARY_PATH=str(libraries), DRIVER_LOG=str(log))
        sandbox.environment.update(DRIVER_GPUS=str(gpus), DRIVER_VERSION=str(version))
        process = sandbox.start(*command)
        output = " ".join(process.communicate(timeout=600)[0].split())
        sandbox.assert_nothing_left()
        events = log.read_text().splitlines()
        assert "fork other" not in events
        assert not any(event.startswith("poisoned") for event in events)
        return process.returncode, output, events

    return run


@pytest.fixture
def cuda_build():
    if not torch.backends.cuda.is_built():
        assert not os.environ.get("SHARDCHECK_CUDA_BUILD"), "this torch is a CPU build"
        pytest.skip("needs a CUDA build of torch")


def test_a_target_that_touches_the_driver_is_loaded_again_by_clean_ranks(sandbox, run):
    (sandbox.folder / "policy.py").write_text(TOUCHING)
    code, output, events = run(*SHARDCHECK, "verify", "policy.py:scenario", "--html=report.html")
    assert (code, "bit for bit" in output) == (0, True), output
    assert sum(event.startswith("init") for event in events) >= 5  # the job and its ranks


@slow
def test_the_functions_of_a_resume_come_from_the_same_load(sandbox, run):
    (sandbox.folder / "policy.py").write_text(TOUCHING)
    code, output, _ = run(*SHARDCHECK, "verify", "policy.py:resumed")
    assert (code, "pass resume" in output) == (0, True), output


@slow
def test_the_death_of_such_a_rank_is_still_seen(sandbox, run):
    (sandbox.folder / "policy.py").write_text(TOUCHING)
    code, output, _ = run(*SHARDCHECK, "verify", "policy.py:crashing")
    assert (code, "segmentation fault at policy.py:16" in output) == (1, True), output


@slow
def test_a_server_that_touches_the_driver_while_it_warms_up_is_replaced(sandbox, run):
    (sandbox.folder / "kernels_of_ours.py").write_text(
        "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)\n"
    )
    (sandbox.folder / "main.py").write_text(
        "from fixtures.jobs import call_in_job\n"
        "from shardcheck.launch.forking import driver_may_be_initialised as touched\n"
        "for _ in range(2):\n"
        "    print(call_in_job(touched, warm=['kernels_of_ours']))\n"
    )
    assert run(sys.executable, "main.py") == (0, "False False", ["init other"])


@slow
@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize(
    ("gpus", "arguments", "reason"),
    [
        (1, LLAMA, "2 ranks would share 1 GPU"),
        (2, LLAMA, "CUDA does not start"),
        (8, LLAMA, "CUDA does not start"),
        (2, (*LLAMA, "--lora"), "CUDA does not start"),
        (2, (*LLAMA, "--config", ROOT / "examples/accelerate_fsdp2.yaml"), "CUDA does not start"),
        (2, ("run", ROOT / "examples/distil.py"), "CUDA does not start"),
    ],
)
def test_auto_falls_back_to_the_cpu_and_says_why(run, gpus, arguments, reason):
    if "--lora" in arguments and os.environ.get("SHARDCHECK_CUDA_BUILD"):
        assert find_spec("bitsandbytes"), "it is bitsandbytes that touches the driver on import"
    code, output, _ = run(*SHARDCHECK, *arguments, gpus=gpus)
    assert (code, f"Chose gloo on the CPU: {reason}" in output) == (0, True), output


@slow
@pytest.mark.usefixtures("cuda_build")
def test_under_nccl_the_ranks_are_the_first_to_call_the_driver(run):
    target = f"{ROOT}/fixtures/endless.py:plain"
    code, output, events = run(*SHARDCHECK, "verify", target, "--backend=nccl", gpus=2)
    assert (code, "--backend nccl needs a GPU, and CUDA does not start" in output) == (2, True)
    assert set(events) == {"init rank"}


@slow
@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize(
    ("machine", "cause"),
    [({"version": 12020}, "too old"), ({"CUDA_VISIBLE_DEVICES": "MIG-1,MIG-2"}, "MIG instance")],
)
def test_device_cuda_exits_2_with_the_real_cause(run, machine, cause):
    code, output, _ = run(*SHARDCHECK, *LLAMA, "--device=cuda", gpus=2, **machine)
    assert (code, cause in output, "--device cpu" in output) == (2, True, True), output
