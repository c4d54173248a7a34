"""Findings as workflow commands."""

from dataclasses import replace

import pytest

from fixtures.reports import FAILING, FINDING, PASSING, UNDECIDED, WARNING
from shardcheck.data.finding import Location
from shardcheck.report import annotations


@pytest.fixture(autouse=True)
def _in_a_folder_of_a_repository(tmp_path, monkeypatch):
    (tmp_path / "repository/project").mkdir(parents=True)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "repository"))
    monkeypatch.chdir(tmp_path / "repository/project")


def test_each_finding_is_one_line_at_its_place_or_else_at_the_fallback():
    error, warning = annotations.lines(FAILING, Location("policy.json", 1))
    assert error == (
        "::error file=project/train.py,line=12,title=shardcheck%3A unsynced-parameter in "
        "policy.py%3Abad::score.weight is not synchronised between ranks%0AIt belongs to no FSDP "
        "unit.%0AThe loss still falls.%0AFix: call `fully_shard(model)` on the root."
    )
    assert warning.startswith("::warning file=project/policy.json,line=1,")


def test_a_line_outside_the_repository_is_not_a_place():
    report = replace(PASSING, findings=(replace(FINDING, location=Location("../../lib.py", 3)),))
    [line] = annotations.lines(report)
    assert line.startswith("::error title=")


def test_whatever_turns_the_job_red_is_an_error():
    [strict] = annotations.lines(replace(PASSING, findings=(WARNING,), strict=True))
    [undecided] = annotations.lines(UNDECIDED)
    assert strict.startswith("::error ")
    assert undecided.startswith("::error ")
    assert undecided.endswith("::No step was compared.")
    assert list(annotations.lines(PASSING)) == []


def test_a_users_text_can_neither_end_the_command_nor_add_a_property():
    text = "a,line=9::b%0A\r\n::notice::c"
    assert annotations.command("error", text, text) == (
        "::error title=shardcheck%3A a%2Cline=9%3A%3Ab%250A\\r%0A%3A%3Anotice%3A%3Ac"
        "::a,line=9::b%250A\\r%0A::notice::c"
    )


def test_a_log_keeps_its_words_but_holds_no_command():
    log = "test.py::test_a\n  ::notice::a\nb ##[error]c\r::notice::d"
    assert annotations.defused(log).splitlines() == [
        "test.py::test_a",
        "  : :notice::a",
        "b ## [error]c\\r::notice::d",
    ]


@pytest.mark.parametrize("letter", ["a", "\U0001f600", "\x1b"], ids=["ascii", "emoji", "escaped"])
def test_the_fix_survives_a_message_that_the_runner_would_cut(letter):
    finding = replace(FINDING, symptoms=(letter * 5000,))
    [line] = annotations.lines(replace(PASSING, findings=(finding,)))
    message = line.split("::", 2)[2].replace("%0A", "\n")
    assert 4000 < len(message.encode("utf-16-le")) // 2 <= 4096
    assert message.startswith(FINDING.message)
    assert message.endswith(f"Fix: {FINDING.fix}")


@pytest.mark.parametrize(("count", "last"), [(10, "unsynced-parameter"), (11, "2 more errors")])
def test_the_tenth_error_sums_up_those_that_the_runner_would_drop(count, last):
    *errors, warning = annotations.lines(replace(PASSING, findings=(WARNING, *[FINDING] * count)))
    assert len(errors) == 10
    assert f"title=shardcheck%3A {last}" in errors[-1]
    assert warning.startswith("::warning ")
