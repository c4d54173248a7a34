"""Another repository records a baseline, changes its policy, is stopped, updates and passes."""

import re
import shlex
import subprocess
import sys

import pytest
import torch.distributed.fsdp  # noqa: F401  pytester would unload it, and it cannot load twice.

from fixtures import outside

DIFFERENCE = "layers.*: 2 units became part of the root"


def flat(text):
    return " ".join(text.split())


@pytest.mark.slow
def test_through_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    baseline = tmp_path / "policy.json"
    gate = ["verify", "policy.py:scenario", "--baseline", baseline.name]
    outside.write_policy(tmp_path)
    assert cli(*gate, "--update").exit_code == 0
    recorded = baseline.read_bytes()

    outside.write_policy(tmp_path, layers=False)
    stopped = cli(*gate, "--markdown", "report.md", "--html", "report.html")
    assert stopped.exit_code == 1
    assert DIFFERENCE in flat(stopped.stdout)
    assert DIFFERENCE in (tmp_path / "report.html").read_text()
    assert DIFFERENCE in (tmp_path / "report.md").read_text().replace("\\", "")
    assert baseline.read_bytes() == recorded

    accept = re.search(r"shardcheck (verify .* --update)", flat(stopped.stdout))[1]
    assert cli(*shlex.split(accept)).exit_code == 0
    assert baseline.read_bytes() != recorded
    assert cli(*gate).exit_code == 0


@pytest.mark.slow
def test_through_pytest_with_four_workers(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-B", "-m", "pytest", "-n", "4", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout

    def baselines():
        return {file.name: file.read_text() for file in tmp_path.glob("__baselines__/*/*")}

    (tmp_path / "test_policy.py").write_text(outside.TESTS)
    outside.write_policy(tmp_path)
    assert run("--shardcheck-update")[0] == 0
    recorded = baselines()
    assert set(recorded) == {"test_policy[2].json", "test_policy[3].json"}

    outside.write_policy(tmp_path, layers=False)
    code, output = run()
    assert (code, baselines()) == (1, recorded)
    assert DIFFERENCE in flat(output)
    assert "pytest 'test_policy.py::test_policy[3]' --shardcheck-update" in flat(output)
    assert "2 runs: 2 fail" in output

    assert run("--shardcheck-update")[0] == 0
    assert all(text != recorded[name] for name, text in baselines().items())
    code, output = run()
    assert (code, "2 runs: 2 pass" in output) == (0, True)


def test_the_fixture_fails_without_a_baseline_and_records_none_from_a_faulty_run(project):
    project.makepyfile(test_policy=outside.TESTS)
    one_test = "test_policy.py::test_policy[2]"
    outside.write_policy(project.path)
    missing = project.runpytest(one_test)
    missing.assert_outcomes(failed=1)
    assert "baseline-missing" in missing.stdout.str()

    outside.write_policy(project.path, root=False)
    faulty = project.runpytest(one_test, "--shardcheck-update")
    faulty.assert_outcomes(failed=1)
    assert "unsynced-parameter" in faulty.stdout.str()
    assert not (project.path / "__baselines__").exists()
