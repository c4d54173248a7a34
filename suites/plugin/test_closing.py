"""The closing summary and the files of a whole run, from made-up reports."""

import json
from xml.etree import ElementTree

import pytest

TESTS = """
    from dataclasses import replace
    from fixtures.reports import FAILING, PASSING, WARNING
    from shardcheck import Scenario, api

    def verify(report):
        for observe in api.observers:
            observe(report)
        return report

    def test_good():
        assert verify(PASSING).ok

    def test_warned():
        assert verify(replace(PASSING, findings=(WARNING,))).ok

    def test_bad():
        assert verify(FAILING).ok

    def test_meant():
        assert not verify(FAILING).ok

    def test_refused():
        Scenario(model=None)

    def test_unrelated():
        pass
"""
FILES = [f"--shardcheck-{name}=out/all.{name}" for name in ("json", "markdown", "html")]
TALLY = "5 runs: 1 fail, 1 inconclusive, 2 pass, 1 allowed to fail"


@pytest.fixture
def project(project, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    project.makepyfile(test_it=TESTS)
    return project


@pytest.mark.parametrize("workers", ["0", "2"])
def test_every_run_reaches_the_summary_and_the_files(project, workers):
    result = project.runpytest("-n", workers, "--junitxml=out/junit.xml", *FILES)
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*= shardcheck =*",
            "FAIL test_it.py::test_bad: score.weight * 1 more finding (unsynced-parameter)",
            "INCONCLUSIVE test_it.py::test_refused: The scenario*",
            "WARN test_it.py::test_warned: The model is a single unit (single-unit)",
            f"{TALLY} (gloo on cpu; nccl on cuda:0 + cuda:1)",
            "Wrote *all.json",
        ]
    )
    out = project.path / "out"
    assert TALLY in (out / "all.markdown").read_text()
    assert TALLY in (out / "all.html").read_text()
    document = json.loads((out / "all.json").read_text())
    assert document["verdict"] == "fail"
    assert [(run["test"], run["verdict"], run["allowed_to_fail"]) for run in document["runs"]] == [
        ("test_it.py::test_bad", "fail", False),
        ("test_it.py::test_good", "pass", False),
        ("test_it.py::test_meant", "fail", True),
        ("test_it.py::test_refused", "inconclusive", False),
        ("test_it.py::test_warned", "pass", False),
    ]
    case = ElementTree.parse(out / "junit.xml").find(".//testcase[@name='test_bad']")
    verdict, setup, _, error = (each.get("value") for each in case.iter("property"))
    assert (verdict, "nccl on cuda:0" in setup) == ("fail", True)
    assert error.startswith("error unsynced-parameter: score.weight is not synchronised")


def test_in_a_workflow_findings_are_annotations_on_their_tests(project, monkeypatch):
    assert "::error" not in project.runpytest().stdout.str()
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path))
    lines = project.runpytest().outlines
    assert [line.partition(",title=")[0] for line in lines if line.startswith("::")] == [
        "::error file=train.py,line=12",
        "::error file=test_it.py,line=22",
        "::warning file=test_it.py,line=16",
        "::warning file=test_it.py,line=13",
    ]


def test_the_tests_and_unused_baselines_share_githubs_ten_annotations(project, monkeypatch):
    copies = "".join(f"\n    def test_bad_{n}(): test_bad()" for n in range(11))
    project.makepyfile(test_it=TESTS + copies)
    (unused := project.path / "__baselines__/test_gone").mkdir(parents=True)
    (unused / "test_gone.json").touch()
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    lines = project.runpytest().outlines
    errors = [line for line in lines if line.startswith("::error ")]
    warnings = [line for line in lines if line.startswith("::warning ")]
    assert (len(errors), len(warnings)) == (10, 10)
    assert "4 more errors" in errors[-1]
    assert "test_refused" in errors[-1]
    assert "test_gone.json" in warnings[-1]


def test_files_without_a_run_do_not_claim_a_pass(project):
    project.runpytest("-k", "test_unrelated", *FILES).assert_outcomes(passed=1)
    assert json.loads((project.path / "out/all.json").read_text())["verdict"] == "inconclusive"


def test_a_file_that_cannot_be_written_at_the_end_fails_the_run(project):
    project.makepyfile(test_it="def test_it(): open('out', 'w').close()")
    result = project.runpytest(*FILES)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*all.json*", "Fix: *"])
