"""What the import contract in pyproject.toml cannot say."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import shardcheck
from shardcheck.api import ModelTarget, jobs
from shardcheck.judge.catalogue import CAUSES
from shardcheck.judge.cause import Cause

SOURCE = Path(shardcheck.__file__).parent


def test_the_doors_the_judge_the_reports_and_the_data_import_no_torch():
    modules = []
    for package in ("cli", "pytest_plugin", "judge", "report", "data", "integrations"):
        for file in (SOURCE / package).rglob("[!_]*.py"):
            modules.append(".".join(file.relative_to(SOURCE.parent).with_suffix("").parts))
    code = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("door", ["cli", "pytest_plugin"])
def test_a_door_reaches_the_engine_only_through_the_api(door):
    # `explain` prints the judge's table of causes.
    allowed = {door, "api", "data", "errors", "judge", "options", "patching", "report", "scenario"}
    for file in (SOURCE / door).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardcheck."):
                assert node.module.split(".")[1] in allowed, file


def test_every_module_that_a_job_has_the_server_import_exists():
    names = {*jobs.ScriptJob.warm}
    for target in (ModelTarget("llama"), ModelTarget("llama", config=Path("fsdp.yaml"))):
        names.update(jobs.VerifyJob(target, None, None, False).warm)
        names.update(jobs.PlanJob(target, None, None).warm)
    assert all(map(importlib.util.find_spec, names))


def test_every_module_of_causes_is_in_the_catalogue():
    for file in (SOURCE / "judge/causes").glob("[!_]*.py"):
        members = vars(importlib.import_module(f"shardcheck.judge.causes.{file.stem}")).values()
        assert {each.id for each in members if isinstance(each, Cause)} <= CAUSES.keys()
