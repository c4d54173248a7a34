"""Each run starts afresh, whatever the last one did."""

import importlib
import os
import stat
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from fixtures.models import Decoder
from fixtures.sharding import Kit
from fixtures.versions import needs
from shardcheck import BadInput, verify
from shardcheck.launch import client

KIT = Kit(version=1)


def before_building(action):
    def build():
        action()
        return Decoder()

    return KIT.scenario(model=build, steps=1)


def test_patches_seeds_and_variables_do_not_reach_the_next_run():
    def meddle():
        torch.nn.functional.dropout = lambda states, *_: states
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(1)
        os.environ["MEDDLED"] = "yes"

    def look():
        assert "MEDDLED" not in os.environ

    first, meddled, again = (verify(before_building(each)) for each in (look, meddle, look))
    assert (first.ok, meddled.ok, again.ok) == (True, True, True)
    assert first.fsdp_loss == again.fsdp_loss != meddled.fsdp_loss


def test_ranks_get_the_callers_environment_and_folder_as_they_are_now(monkeypatch, tmp_path):
    folder = tmp_path / "día de prueba"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GREETING", "hola")
    assert verify(before_building(lambda: Path(os.environ["GREETING"]).touch())).ok
    assert (folder / "hola").exists()


def test_a_module_that_is_edited_between_two_runs_is_read_again(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)

    def verdict_with(units):
        source = f"def wrap(kit, model):\n    return kit.shard(model) if {units} else model\n"
        (tmp_path / "edited_policy.py").write_text(source)
        wrap = lambda model: importlib.import_module("edited_policy").wrap(KIT, model)  # noqa: E731
        return verify(KIT.scenario(wrap=wrap, steps=1)).verdict

    assert [verdict_with(1), verdict_with(0)] == ["pass", "fail"]


@needs("psutil>=6")
def test_nothing_listens_beyond_loopback_and_the_scratch_folder_is_private():
    def look():
        dist.barrier()
        job = psutil.Process().parent()
        for process in (job.parent(), job, psutil.Process()):
            for connection in process.net_connections("all"):
                assert not connection.laddr or connection.laddr[0] in ("127.0.0.1", "::1")
        from shardcheck.launch.protocol import current_job

        assert stat.S_IMODE(current_job.scratch.stat().st_mode) == 0o700

    report = verify(before_building(look))
    assert report.ok, str(report)


@pytest.mark.slow
def test_a_warm_server_that_dies_between_runs_is_replaced():
    scenario = KIT.scenario(steps=1)
    assert verify(scenario).ok
    client._servers[False].process.kill()
    assert verify(scenario).ok


def test_a_scenario_that_cannot_be_sent_is_bad_input():
    lock = threading.Lock()
    with pytest.raises(BadInput, match="cannot be sent to the ranks"):
        verify(before_building(lambda: lock.locked()))
