"""A script gets no pass that it has not earned, and is told why."""

import pytest

from fixtures.scripts import FOLDER, check

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("never_steps", "before any optimizer step"),
        ("unrepeatable_data", "different inputs at step 1"),
        pytest.param("only_decays", "Every gradient was zero", marks=slow),
        pytest.param("exits_early", "before any optimizer step", marks=slow),
        pytest.param("masks_a_gradient_under_ddp", "changes a gradient", marks=slow),
    ],
)
def test_it_is_inconclusive(name, reason):
    report = check("doubtful.py", name, steps=2, fsdp_optional=True)

    assert report.verdict == "inconclusive", str(report)
    assert reason in report.doubts[0]


def test_a_crash_of_the_scripts_own_exits_3_with_its_line_and_its_output(cli, tmp_path):
    log = tmp_path / "script.log"
    result = cli("run", "--log", log, FOLDER / "doubtful.py", "misses_its_data")

    assert result.exit_code == 3
    assert "no-such-data.pt" in result.stdout
    assert "doubtful.py:" in result.stdout
    assert "reading the data" in result.stdout
    assert "reading the data" in log.read_text()


@slow
def test_checks_that_need_no_reference_still_fail_a_script():
    report = check("doubtful.py", "unrepeatable_data_and_no_root")

    assert (report.verdict, report.causes) == ("fail", ["unsynced-parameter"])
    assert report.checks["gradients-match"] == "skipped"


@slow
def test_equal_batches_are_a_warning():
    report = check("doubtful.py", "same_batches")

    assert (report.verdict, report.causes) == ("pass", ["same-batches"])
