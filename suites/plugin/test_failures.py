"""A failure shows the user's line and the report, and none of our frames."""

import re

import pytest
import torch.distributed.fsdp  # noqa: F401  pytester would unload it, and it cannot load twice.

from fixtures import outside

OUR_FRAME = re.compile(r"shardcheck/[\w/]+\.py")


def test_a_fault_shows_its_report(project):
    outside.write_policy(project.path, root=False)
    project.makepyfile("""
        from policy import scenario
        from shardcheck import assert_parity

        def test_it():
            assert_parity(scenario)
    """)
    result = project.runpytest("--shardcheck-steps=2", "--shardcheck-world-size=3")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [">*assert_parity(scenario)", "E *unsynced-parameter*", "E *Fix: *"]
    )
    assert "3 ranks" in result.stdout.str()
    assert not OUR_FRAME.search(result.stdout.str())


@pytest.mark.parametrize(
    "source",
    [
        "Scenario(len, len, len, len, steps=0)",
        "def test_it(): Scenario(len, len, len, len, steps=0)",
        "def test_it(): verify(Scenario(len, len, len, len), steps=0)",
        "def test_it(shardcheck_baseline): shardcheck_baseline(None, seq_len=0)",
    ],
)
def test_bad_input_shows_its_cause_and_fix(project, source):
    project.makepyfile(f"from shardcheck import Scenario, verify\n{source}")
    result = project.runpytest()
    result.stdout.fnmatch_lines(["*=0)", "E *BadInput: The number of * is 0.", "E *Fix: *"])
    assert not OUR_FRAME.search(result.stdout.str())
    assert OUR_FRAME.search(project.runpytest("--full-trace").stdout.str())


def test_two_checks_in_one_test_cannot_share_a_baseline(project):
    project.makepyfile("""
        import pytest
        from shardcheck import BadInput

        def test_it(shardcheck_baseline):
            with pytest.raises(BadInput):
                shardcheck_baseline(None, seq_len=0)
            shardcheck_baseline(None)
    """)
    project.runpytest().stdout.fnmatch_lines(["E *already used the baseline*", "E *name=*"])


def test_the_summary_has_one_line_for_all_examples_that_fail_alike(project):
    project.makepyfile("""
        from shardcheck import api
        from shardcheck.report.model import Finding, Report

        def test_it():
            for size in (64, 16, 4):
                finding = Finding("sharded", "error", f"It fails at {size}", cause="broken-tie")
                api.published(Report("", "gloo", ("cpu",), 2, findings=(finding,)))
            raise AssertionError
    """)
    lines = [line for line in project.runpytest().outlines if "test_it: It fails" in line]
    assert [line.partition("test_it: ")[2] for line in lines] == [
        "It fails at 4 (broken-tie), in 3 runs"
    ]
