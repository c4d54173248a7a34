import multiprocessing
import tempfile
import time

import pytest

from shardcheck import BadInput
from shardcheck.launch import client, placement
from shardcheck.launch.gpus import Gpus, lease
from shardcheck.launch.placement import UnusableGpus, choose, on_working_devices
from shardcheck.options import Options


@pytest.mark.parametrize(
    ("options", "gpus", "backend", "used"),
    [
        (Options(), 0, "gloo", 0),
        (Options(), 1, "gloo", 0),
        (Options(), 8, "nccl", 2),
        (Options(backend="gloo"), 8, "gloo", 0),
        (Options(device="cpu"), 8, "gloo", 0),
        (Options(device="cuda"), 2, "nccl", 2),
        (Options(device="cuda"), 1, "gloo", 1),
        (Options(backend="nccl"), 1, "nccl", 1),
        (Options(backend="gloo", device="cuda"), 2, "gloo", 2),
    ],
)
def test_the_choice_for_two_ranks(options, gpus, backend, used):
    choice = choose(options, 2, gpus)
    assert (choice.backend, choice.gpus) == (backend, used)
    assert choice.reason or options != Options()


@pytest.mark.parametrize("options", [Options(backend="nccl"), Options(device="cuda")])
def test_an_explicit_choice_never_falls_back(options):
    with pytest.raises(BadInput, match="needs a GPU"):
        choose(options, 2, gpus=0)


def placed(monkeypatch, tmp_path, options, busy, gpu_ids=()):
    """Where two ranks end up on a machine with four GPUs."""

    def check(chosen):
        if unusable := sorted(set(chosen.gpus) & set(busy)):
            raise UnusableGpus(f"GPU {unusable[0]} is busy", unusable)
        return chosen

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(placement, "visible_gpus", lambda: Gpus(tuple("0123")))
    return on_working_devices(check, options, 2, gpu_ids)


@pytest.mark.parametrize(
    ("busy", "gpu_ids", "used"),
    [("", "", "01"), ("02", "", "13"), ("", "23", "23"), ("", "67", "01"), ("012", "", "")],
)
def test_auto_takes_gpus_that_work(monkeypatch, tmp_path, busy, gpu_ids, used):
    chosen = placed(monkeypatch, tmp_path, Options(), busy, tuple(gpu_ids))
    assert chosen.gpus == tuple(used)
    assert used or chosen.reason == "Chose gloo on the CPU: GPU 2 is busy."


def test_device_cuda_names_the_fault_of_the_last_gpu(monkeypatch, tmp_path):
    with pytest.raises(BadInput, match="needs a GPU, and GPU 2 is busy"):
        placed(monkeypatch, tmp_path, Options(device="cuda"), "0123")


@pytest.mark.parametrize(
    ("system", "expected"), [({}, "no_proxy"), ({"https": "http://proxy:1"}, "https_proxy")]
)
def test_on_macos_no_fork_has_to_ask_the_system_for_proxies(monkeypatch, system, expected):
    monkeypatch.setattr(client.sys, "platform", "darwin")
    monkeypatch.setattr(client.os, "environ", {})
    monkeypatch.setattr(client.urllib.request, "getproxies", lambda: system)
    assert [name for name in client._environment() if name.endswith("_proxy")] == [expected]


def test_no_two_processes_hold_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def work():
        for _ in range(5):
            with lease(["0", "1", "2"], 2) as gpus:
                marks = [tmp_path / f"using-{gpu}" for gpu in gpus]
                for mark in marks:
                    mark.touch(exist_ok=False)
                time.sleep(0.01)
                for mark in marks:
                    mark.unlink()

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
