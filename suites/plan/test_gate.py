"""What the gate says about a change, and when it writes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from fixtures.plans import LAYERED, UNDIVIDED, group, report_of
from shardcheck import BadInput, Finding
from shardcheck.data.memory import Memory, Moment
from shardcheck.options import Workload
from shardcheck.plan.baseline import read
from shardcheck.plan.changes import plan_changes
from shardcheck.plan.gate import Gate

ACCEPT = "make accept"
MIB = 2**20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "baselines" / "plan.json"


def record(path, report):
    return Gate(path, update=True).apply(report)


def check(path, report):
    return Gate(path, accept_command=ACCEPT).apply(report)


def with_peak(running, loading=10, seq_len=512):
    moments = (
        Moment(0, "wrap", None, {"parameters": loading * MIB}),
        Moment(2, "backward", None, {"activations": running * MIB}),
    )
    return report_of(LAYERED, memory=Memory(Workload(seq_len), *moments))


def test_a_missing_baseline_fails_and_is_not_written(path):
    report = check(path, report_of(LAYERED))
    assert (report.checks, report.causes) == ({"baseline": "fail"}, ["baseline-missing"])
    assert report.findings[0].fix.endswith(ACCEPT)
    assert not path.parent.exists()


def test_a_change_fails_with_the_difference_until_it_is_accepted(path):
    record(path, report_of(LAYERED))
    assert check(path, report_of(LAYERED)).checks == {"baseline": "pass"}
    [finding] = check(path, report_of(UNDIVIDED)).findings
    assert finding.explanation == [
        "model.layers.*: 4 units became part of the root",
        "the root: parameters 190 -> 590",
        "largest unit 3.1x (190 to 590 parameters)",
        "all-gathers per step 9 to 1",
        "all-gather traffic per step 3.9 KiB to 2.3 KiB",
        "reduce-scatters per step 5 to 1",
    ]
    assert finding.fix.endswith(ACCEPT)
    assert read(path).plan == LAYERED
    record(path, report_of(UNDIVIDED))
    assert check(path, report_of(UNDIVIDED)).ok


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"world_size": 8}, "ranks 2 to 8"),
        ({"frozen": ("head.weight",)}, "now frozen: head.weight"),
        ({"outside": ("score.weight",)}, "now in no unit: score.weight"),
        ({"collectives": None}, "this run has no record of the collectives"),
        (
            {"units": (*LAYERED.units, group("model.layers.*.mlp", count=4))},
            "model.layers.*.mlp: 4 new units, split from model.layers.*",
        ),
        (
            {"units": (LAYERED.units[0], group("model.layers.{0-2}", count=3))},
            "model.layers.{0-2}: 4 to 3 units",
        ),
        (
            {"units": (LAYERED.units[0], group("model.layers.*", 4, strategy="FSDP1 NO_SHARD"))},
            "model.layers.*: strategy FSDP2 FULL_SHARD -> FSDP1 NO_SHARD",
        ),
        ({"units": LAYERED.units[1:]}, "the root: 1 unit went, and no unit took its place"),
    ],
)
def test_each_kind_of_change_has_its_words(changed, said):
    assert plan_changes(LAYERED, replace(LAYERED, **changed))[0].text == said


@pytest.mark.parametrize(
    "flaw",
    [
        {"findings": (Finding("ranks-agree", "error", "They drift", "fix it."),)},
        {"findings": (Finding("sharded", "warning", "One unit", "fix it."),), "strict": True},
        {"doubts": ("No step was compared.",)},
    ],
    ids=["failed", "strict", "inconclusive"],
)
def test_a_run_that_did_not_pass_writes_nothing(path, flaw):
    record(path, report_of(LAYERED))
    report = record(path, report_of(UNDIVIDED, **flaw))
    assert not report.ok
    assert report.checks["baseline"] == "skipped"
    assert read(path).plan == LAYERED


def test_a_run_without_a_plan_cannot_pass(path):
    record(path, report_of(LAYERED))
    assert check(path, report_of(None)).verdict == "inconclusive"


def test_a_place_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="cannot be written"):
        Gate(tmp_path / "file" / "plan.json", update=True)


def test_writers_at_once_leave_only_whole_files(path):
    def write_and_read(plan):
        record(path, report_of(plan))
        return read(path).plan

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(write_and_read, [LAYERED, UNDIVIDED] * 20))
    assert all(plan in (LAYERED, UNDIVIDED) for plan in seen)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("report", "said"),
    [
        (with_peak(50), None),
        (with_peak(105), None),
        (with_peak(100, loading=90), None),
        (with_peak(106), "peak memory 100.0 MiB to 106.0 MiB (+6%; the margin is 5%)"),
        (
            with_peak(100, loading=120),
            "peak memory while loading 10.0 MiB to 120.0 MiB (+1100%; the margin is 5%)",
        ),
        (with_peak(100, seq_len=256), "the peak's seq_len 512 to 256"),
        (report_of(LAYERED), "this run could not predict the memory peak"),
    ],
)
def test_the_peak_may_rise_only_by_the_margin(path, report, said):
    record(path, with_peak(100))
    checked = check(path, report)
    assert [change.text for change in checked.plan_changes] == ([said] if said else [])
    assert checked.ok == (said is None)


def test_a_margin_set_in_the_file_holds_and_survives_an_update(path):
    record(path, with_peak(100))
    path.write_text(path.read_text().replace('"margin_percent": 5', '"margin_percent": 20'))
    assert check(path, with_peak(119)).ok
    record(path, with_peak(200))
    assert read(path).peak.margin_percent == 20
