"""shardcheck beside what people have installed, and without what they have not."""

import json
import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

import shardcheck
from fixtures import outside
from fixtures.processes import ROOT
from shardcheck import BadInput
from shardcheck.data.libraries import LIBRARIES
from shardcheck.patching.versions import require_supported_torch

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HUGGING_FACE = (
    *("accelerate", "datasets", "diffusers", "hf_", "huggingface", "kernels", "peft"),
    *("safetensors", "tokenizers", "transformers", "trl"),
)

CHECKS = f"""\
import json
from importlib.util import find_spec

from shardcheck.cli.main import execute

assert not any(map(find_spec, {HUGGING_FACE}))
commands = {{
    "script": ["run", "--steps=2", {str(ROOT / "examples/spawn_fsdp1.py")!r}],
    "scenario": ["verify", "policy.py:scenario"],
    "plan": ["plan", "policy.py:scenario"],
    "memory": ["memory", "policy.py:scenario"],
    "model": ["verify", "--model=llama"],
}}
print(json.dumps({{name: execute(words) for name, words in commands.items()}}))
"""


def test_pip_has_no_reason_to_replace_the_training_stack_or_to_downgrade_anything():
    extras = PROJECT["optional-dependencies"]
    wanted = map(Requirement, [*PROJECT["dependencies"], *extras["lora"], *extras["pytest"]])
    ranges = {each.name: each.specifier for each in wanted}
    too_old = {"torch": "2.0", "transformers": "4.30", "accelerate": "0.20", "peft": "0.4"}
    assert all(version in ranges[name] for name, version in too_old.items())
    assert {bound.operator for each in ranges.values() for bound in each} == {">="}


def test_the_nightly_jobs_run_the_oldest_versions_that_are_called_tested():
    pins = set(re.findall(r"(\w+)==([\d.]+)\.\*", (ROOT / "ci/other-torch").read_text()))
    oldest = {(each.package, each.tested[0]) for each in LIBRARIES.values() if each.tested}
    assert len(oldest) >= 3
    assert oldest | {("torch", LIBRARIES["torch"].tested[1])} <= pins


def test_a_torch_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__="2.7.1+cu126"))
    with pytest.raises(BadInput, match=r"needs torch 2\.8 or newer, and 2\.7\.1"):
        require_supported_torch()


@pytest.mark.slow
def test_pure_pytorch_is_checked_with_no_hugging_face_package(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    for folder in dict.fromkeys(Path(each.__file__).parents[1] for each in (pytest, torch)):
        for package in folder.iterdir():
            if not (package.name.startswith(HUGGING_FACE) or (site / package.name).exists()):
                (site / package.name).symlink_to(package)
    if not (site / "shardcheck").exists():
        (site / "shardcheck").symlink_to(Path(shardcheck.__file__).parent)
    outside.write_policy(tmp_path)

    done = subprocess.run(
        [tmp_path / "venv/bin/python", "-c", CHECKS],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    exit_codes = json.loads(done.stdout.splitlines()[-1])
    expected = {"script": 0, "scenario": 0, "plan": 0, "memory": 0, "model": 2}
    assert exit_codes == expected, done.stdout + done.stderr
    assert "needs transformers, which is not installed" in done.stderr
