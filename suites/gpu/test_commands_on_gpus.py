"""Models, configs and scripts on real GPUs. With a single GPU the ranks share it."""

import json
from dataclasses import replace

import pytest

from fixtures.processes import ROOT
from fixtures.scripts import check, set_ups
from shardcheck import assert_parity, verify_script
from shardcheck.hf import model_scenario

pytestmark = pytest.mark.gpu
on_both_backends = pytest.mark.parametrize("backend", ["nccl", "gloo"])


@on_both_backends
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--lora"],
        ["--fsdp=1", "--precision=fp16"],
        ["--config", ROOT / "examples/accelerate_fsdp2.yaml"],
        ["--config", ROOT / "fixtures/configs/fsdp1-hybrid.yaml"],
        ["--config", ROOT / "fixtures/configs/trainer.json"],
    ],
    ids=lambda flags: " ".join(getattr(flag, "name", flag) for flag in flags),
)
def test_a_model_passes(cli, tmp_path, flags, backend):
    where = "--device=cuda", f"--backend={backend}", f"--json={tmp_path / 'report.json'}"
    done = cli("verify", "--model", "llama", *flags, *where)
    assert done.exit_code == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["backend"] == backend
    assert all(device.startswith("cuda:") for device in report["devices"])


def test_attention_is_repeatable_on_long_sequences_in_16_bits():
    scenario = model_scenario("llama", precision="fp16")
    assert_parity(replace(scenario, batch=replace(scenario.batch, seq_len=512)))


@on_both_backends
@pytest.mark.parametrize("script", ["distil.py", "spawn_fsdp1.py"])
def test_an_example_script_passes(script, backend):
    report = verify_script(ROOT / "examples" / script, backend=backend)
    assert (report.ok, report.world_size) == (True, 2), str(report)


@on_both_backends
@pytest.mark.parametrize("name", [each.values[0] for each in set_ups("on_gpus.py", set())])
def test_a_script_passes(name, backend):
    report = check("on_gpus.py", name, backend=backend)
    assert report.ok, str(report)


@on_both_backends
@pytest.mark.parametrize(
    "name", ["_saves_on_one_rank", "_runs_out_of_data", "_logs_alone_at_the_end"]
)
def test_a_hang_is_explained(name, backend):
    report = check("on_gpus.py", name, backend=backend)
    assert report.causes == ["collective-mismatch"], str(report)
