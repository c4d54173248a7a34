"""`--resume` launches a script again on its own files, and names the part that is lost."""

import pytest

from fixtures.scripts import FOLDER
from shardcheck import BadInput, verify_script

slow = pytest.mark.slow


def resumed(*flags, resume=True):
    return verify_script(FOLDER / "resumes.py", flags, steps=3, finish=False, resume=resume)


@pytest.mark.parametrize(
    ("flag", "resume"),
    [
        ("fsdp1", True),
        pytest.param("fsdp2", True, marks=slow),
        pytest.param("needs-a-flag", ["--resume"], marks=slow),
        pytest.param("ends-at-its-save", ["longer"], marks=slow),
    ],
)
def test_a_correct_job_resumes(flag, resume):
    report = resumed(flag, resume=resume)

    assert (report.verdict, report.findings, report.checks["resume"]) == ("pass", (), "pass")
    assert "resuming" in report.reached


@pytest.mark.parametrize(
    ("flag", "severity", "words"),
    [
        ("schedule", "error", "The learning rate is lost on resuming\nAt step 5 it is 0.005"),
        pytest.param("slow-schedule", "error", "more calls of the scheduler", marks=slow),
        pytest.param("average", "warning", "`average` is not what it was", marks=slow),
        pytest.param("weights", "error", "The weights are lost", marks=slow),
        pytest.param("optimizer", "error", "The optimizer's state is lost", marks=slow),
        pytest.param("data", "warning", "Step 4 gets the batches of step 1 again", marks=slow),
        pytest.param("random", "warning", "From the same weights and inputs", marks=slow),
        pytest.param("rounds", "warning", "rounded to 16 bits", marks=slow),
        pytest.param("crashes", "error", "raised CheckpointException", marks=slow),
        pytest.param("looks-elsewhere", "error", "starts over", marks=slow),
    ],
)
def test_the_part_that_is_lost_is_named(flag, severity, words):
    report = resumed(flag, resume=["--resume"])

    assert [(each.check, each.severity) for each in report.findings] == [("resume", severity)]
    assert words in report.findings[0].message, str(report)


@slow
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("needs-a-flag", "give that as --resume-args"),
        ("ends-at-its-save", "took no step"),
        ("never-saves", "saved nothing in 12 steps"),
    ],
)
def test_a_job_that_is_not_resumed_is_inconclusive(flag, words):
    report = resumed(flag)

    assert (report.verdict, report.checks["resume"]) == ("inconclusive", "skipped"), str(report)
    assert words in report.doubts[0]
    assert "resuming" not in report.reached


@slow
def test_the_command_line_splits_the_arguments(cli):
    line = "--no-finish", "--steps=3", "--resume-args", "--resume 'a b'"
    done = cli("run", *line, FOLDER / "resumes.py", "needs-a-flag")

    assert done.exit_code == 0, done.stdout
    assert "resumed" in done.stdout


def test_arguments_that_cannot_be_split_are_refused(cli):
    done = cli("run", "--resume-args", "--from 'a", FOLDER / "resumes.py")

    assert (done.exit_code, "mend its quotes" in done.stderr) == (2, True)
    with pytest.raises(BadInput, match="one string"):
        resumed(resume="--from a")
