"""The action, run step by step as a runner would, and what the workflows must never do."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import yaml

from fixtures import outside

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
GITHUB_FILES = [ROOT / "action.yml", *sorted(ROOT.glob(".github/**/*.yml"))]


def steps_of(document):
    holders = document["jobs"].values() if "jobs" in document else [document["runs"]]
    return [step for holder in holders for step in holder["steps"]]


@pytest.fixture
def act(tmp_path):
    """Runs the action's `gate` step -> (exit code, log, job summary, outputs)."""

    def act(**given):
        inputs = {name: entry.get("default") for name, entry in ACTION["inputs"].items()}
        inputs |= {"python": sys.executable, **given}
        [step] = [each for each in steps_of(ACTION) if each.get("id") == "gate"]
        summary, outputs = tmp_path / "summary", tmp_path / "outputs"
        environment = {
            **os.environ,
            **{
                name: inputs[re.search(r"inputs\.(\S+)", value)[1]]
                for name, value in step["env"].items()
            },
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_WORKSPACE": str(tmp_path),
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_OUTPUT": str(outputs),
            "RUNNER_TEMP": str(tmp_path),
        }
        command = ["bash", "-e", "-c", step["run"]]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        pairs = dict(line.split("=", 1) for line in outputs.read_text().splitlines())
        return done.returncode, done.stdout + done.stderr, summary.read_text(), pairs

    return act


@pytest.mark.slow
def test_the_action_stops_a_changed_policy_and_passes_the_recorded_one(act, cli, tmp_path):
    outside.write_policy(tmp_path)
    baseline = tmp_path / "the policy.json"
    recording = cli(
        "verify", f"{tmp_path}/policy.py:scenario", "--baseline", str(baseline), "--update"
    )
    assert recording.exit_code == 0
    code, _, summary, _ = act(target="policy.py:scenario", baseline=baseline.name)
    assert (code, "PASS" in summary) == (0, True)

    outside.write_policy(tmp_path, layers=False)
    code, log, summary, outputs = act(target="policy.py:scenario", baseline=baseline.name)
    assert (code, outputs["exit-code"]) == (1, "1")
    assert re.search("^::error file=the policy.json,.*became part of the root", log, re.MULTILINE)
    assert "became part of the root" in summary
    assert outputs["reports"] not in summary
    reports = Path(outputs["reports"])
    assert "became part of the root" in (reports / "report.html").read_text()
    assert json.loads((reports / "report.json").read_text())["checks"]["baseline"] == "fail"


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"target": "'$(touch made).py:x'"}, "$(touch made).py"),
        ({"target": "a.py:x", "options": "--update"}, "would accept every change"),
        ({"target": "a.py:x --update"}, "would accept every change"),
        ({"target": "'a.py:x"}, "cannot be split"),
        ({"target": "a.py:x", "command": "explain"}, "not a command"),
        ({"target": "--help"}, "wrote no report"),
    ],
)
def test_the_action_says_why_it_could_not_run(act, tmp_path, inputs, reason):
    code, log, summary, outputs = act(**inputs)
    assert (code, outputs) == (2, {"exit-code": "2"})
    assert reason in summary
    assert any(line.startswith("::error ") and reason in line for line in log.splitlines())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("file", GITHUB_FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_no_expression_is_pasted_into_a_shell(file):
    steps = steps_of(yaml.safe_load(file.read_text()))
    assert steps
    assert [step for step in steps if "${{" in step.get("run", "")] == []


def test_no_fork_can_start_the_gpu_workflow_and_nothing_can_skip_it():
    workflow = yaml.load((ROOT / ".github/workflows/gpu.yml").read_text(), yaml.BaseLoader)
    assert set(workflow["on"]) == {"push", "workflow_dispatch"}
    for part in [*workflow["jobs"].values(), *steps_of(workflow)]:
        assert not {"if", "continue-on-error"} & set(part)


@pytest.mark.parametrize("file", GITHUB_FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_no_upload_needs_node_20(file):
    assert not re.search(r"upload-artifact@v[1-5]\b", file.read_text())


def install(workspace, package, python):
    """Runs the action's install step, with `project` as its working-directory."""
    [step] = [each for each in steps_of(ACTION) if each.get("name") == "Install shardcheck"]
    (workspace / "project").mkdir(exist_ok=True)
    folder = step.get("working-directory", ".")
    variables = {"GATE_PYTHON": python, "GITHUB_ACTION_PATH": str(package), "PIP_NO_INDEX": "1"}
    variables["PIP_FIND_LINKS"] = str(workspace)
    return subprocess.run(
        ["bash", "-e", "-c", step["run"]],
        cwd=workspace / folder.replace("${{ inputs.working-directory }}", "project"),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def write_wheel(folder, name, version, *requirements):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.mark.slow
def test_the_action_installs_into_a_relative_python_that_has_no_pip(tmp_path):
    venv.create(tmp_path / "project/.venv", symlinks=True)
    done = install(tmp_path, write_wheel(tmp_path, "tiny", 1), ".venv/bin/python")
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("project/.venv/lib/*/site-packages/tiny.py"))


@pytest.mark.slow
def test_the_action_fails_aloud_rather_than_upgrade_a_package(tmp_path):
    venv.create(tmp_path / "project/.venv", symlinks=True)
    write_wheel(tmp_path, "stack", 2)
    assert install(tmp_path, write_wheel(tmp_path, "stack", 1), ".venv/bin/python").returncode == 0

    done = install(tmp_path, write_wheel(tmp_path, "tiny", 1, "stack>=2"), ".venv/bin/python")
    assert done.returncode == 2
    assert re.search("^::error .*without changing an installed package", done.stdout, re.MULTILINE)

    done = install(tmp_path, write_wheel(tmp_path, "tiny", 2, "stack"), ".venv/bin/python")
    assert done.returncode == 0, done.stderr
    installed = {path.name for path in tmp_path.glob("project/.venv/lib/*/site-packages/*-info")}
    assert {"stack-1.dist-info", "tiny-2.dist-info"} <= installed


def test_the_action_says_that_its_python_is_missing(tmp_path):
    done = install(tmp_path, ROOT, ".venv/bin/python")
    assert done.returncode == 2
    assert re.match("::error .*python is missing.*Fix: ", done.stdout)


FAKE_PYTHON = """#!/usr/bin/env bash
echo "$*" >>"$CALLS"
if [ "$2" = venv ]; then mkdir -p "${!#}/bin" && cp "$0" "${!#}/bin/python"; fi
"""
# Stands in for ci/venv. It writes the largest Markdown report that the command could.
FAKE_VENV = """#!/usr/bin/env bash
echo "cuda=${SHARDCHECK_CUDA_BUILD:-} ${SHARDCHECK_PINS:-}${SHARDCHECK_BESIDE:-} $*" >>"$CALLS"
for word; do
  if [[ $word = *.md ]]; then { echo "## $word"; yes é | head -c 1000000; } >"${word#*=}"; fi
done
"""


@pytest.fixture
def ci(tmp_path):
    """Runs a script of a copy of ci/ that installs nothing -> (its result, the calls it made)."""
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (python := tmp_path / "python").write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def run(*command, **variables):
        (calls := tmp_path / "calls").write_text("")
        base = {"PATH": os.environ["PATH"], "SHARDCHECK_PYTHON": str(python), "CALLS": str(calls)}
        done = subprocess.run(
            command, cwd=tmp_path, env=base | variables, capture_output=True, text=True
        )
        return done, calls.read_text()

    return run


def test_another_torch_index_makes_a_new_environment(ci):
    index = "file:///builds/cuda-12"
    _, first = ci("ci/venv", "true")
    _, chosen = ci("ci/venv", "true", SHARDCHECK_TORCH_INDEX=index)
    _, again = ci("ci/venv", "true", SHARDCHECK_TORCH_INDEX=index)
    _, back = ci("ci/venv", "true")
    assert not re.search("--clear|--index-url", first)
    assert re.search(f"(?s)--clear.*--index-url {index} torch.*--editable", chosen)
    assert again == ""
    assert ("--clear" in back, "--index-url" in back) == (True, False)


@pytest.mark.parametrize(
    ("index", "system", "words"), [("cu126", "0", "not a URL"), ("file:///a", "1", "Unset one")]
)
def test_a_torch_index_that_cannot_be_used_is_refused(ci, index, system, words):
    done, calls = ci(
        "ci/venv", "true", SHARDCHECK_TORCH_INDEX=index, SHARDCHECK_SYSTEM_TORCH=system
    )
    assert (done.returncode, calls) == (2, "")
    assert words in done.stderr


def test_a_framework_is_installed_first_and_shardcheck_under_its_pins(ci, tmp_path):
    _, calls = ci("ci/venv", "true", SHARDCHECK_BESIDE="trl==1.20.0 rich<15")
    steps = r"install --quiet trl==1\.20\.0 rich<15\n.*--format=freeze.*--constraint .*\[pytest\]"
    assert re.search(steps, calls, re.DOTALL)


def test_each_framework_has_pins_and_a_nightly_job(ci, tmp_path):
    (tmp_path / "ci/venv").write_text(FAKE_VENV)
    workflow = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())
    jobs = workflow["jobs"]["check"]["strategy"]["matrix"]["job"]
    rows = (ROOT / "ci/frameworks.txt").read_text().splitlines()
    names = [row.split()[0] for row in rows if not row.startswith("#")]
    assert [job for job in jobs if "frameworks" in job] == [f"frameworks {name}" for name in names]
    for name in names:
        _, calls = ci("ci/job", "frameworks", name)
        assert re.search(rf"{name}\S*==.* pytest suites/frameworks/test_{name}\.py -m  -", calls)
    done, calls = ci("ci/job", "frameworks", "keras")
    assert (done.returncode, calls, "ci/frameworks.txt" in done.stderr) == (2, "", True)


def test_the_three_summaries_of_the_gpu_job_fit_one_step(ci, tmp_path):
    (tmp_path / "ci/venv").write_text(FAKE_VENV)
    summary = tmp_path / "summary"
    done, _ = ci("ci/job", "gpu", GITHUB_STEP_SUMMARY=str(summary))
    assert done.returncode == 0, done.stderr
    assert summary.stat().st_size <= 2**20
    assert summary.read_text(encoding="utf-8").count("\n## ") == 3


def test_pull_requests_run_the_driver_tests_on_a_cuda_build(ci, tmp_path):
    (tmp_path / "ci/venv").write_text(FAKE_VENV)
    done, calls = ci("ci/job", "driver")
    assert done.returncode == 0, done.stderr
    installing, testing = calls.splitlines()
    assert re.search(r"torch==2\.14.* pip install .*bitsandbytes", installing)
    assert testing.startswith("cuda=1 torch==2.14.* pytest suites/launch/test_driver.py -m  -n")
    workflow = yaml.safe_load((ROOT / ".github/workflows/cpu.yml").read_text())
    assert "driver" in workflow["jobs"]["check"]["strategy"]["matrix"]["job"]
