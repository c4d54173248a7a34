"""Baselines and JSON reports that released versions wrote are still what today's code writes.

Each folder of fixtures/released/ is named after a commit, and is never made again.
"""

import json
import shlex
import shutil

import pytest

from fixtures.processes import ROOT

RELEASES = sorted((ROOT / "fixtures" / "released").glob("*/commands.json"))
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
SAME_IN_A_REPORT = (
    "schema",
    "title",
    "verdict",
    "backend",
    "devices",
    "world_size",
    "steps",
    "fsdp",
    "exact",
    "checks",
    "doubts",
    "plan",
)
SAME_IN_A_FINDING = ("check", "severity", "cause", "parameters", "step", "rank", "location")


def stored(kind):
    return [
        pytest.param(path.parent, f"{kind}/{name}", command, id=f"{path.parent.name}-{name}")
        for path in RELEASES
        for name, command in json.loads(path.read_text())[kind].items()
    ]


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    folder = shutil.copytree(release, tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


def field_types(value, path="report"):
    """The path and the type of everything in a document. A list's items share one path."""
    found = {(path, type(value).__name__)}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= field_types(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            found |= field_types(item, f"{path}[]")
    return found


def without_additions(new, old):
    """`new` without the keys that `old` does not have, at any depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old))
    return new


def only(keys, document):
    return {key: document[key] for key in keys}


def test_no_stored_file_is_left_untested():
    files = {path for release in RELEASES for path in release.parent.glob("*/*.json")}
    cases = [case.values for case in (*stored("baselines"), *stored("reports"))]
    assert files == {release / file for release, file, _ in cases} != set()


@pytest.mark.parametrize(("release", "file", "command"), stored("baselines"))
def test_a_stored_baseline_still_opens_and_passes(release, file, command, copy, cli):
    result = cli(*shlex.split(command), "--baseline", file, "--json", "today.json")
    assert result.exit_code == 0, result.stdout + result.stderr
    report = json.loads((copy / "today.json").read_text())
    assert (report["checks"]["baseline"], report["plan_changes"]) == ("pass", [])
    assert (copy / file).read_bytes() == (release / file).read_bytes()


@pytest.mark.parametrize(("release", "file", "command"), stored("reports"))
def test_todays_report_says_all_that_the_stored_one_says(release, file, command, copy, cli):
    old = json.loads((release / file).read_text())
    result = cli(*shlex.split(command), "--json", "today.json")
    assert result.exit_code == EXIT_CODES[old["verdict"]], result.stdout + result.stderr
    new = json.loads((copy / "today.json").read_text())

    assert field_types(old) - field_types(new) == set()
    new = without_additions(new, old)
    assert only(SAME_IN_A_REPORT, new) == only(SAME_IN_A_REPORT, old)
    for found, wanted in zip(new["findings"], old["findings"], strict=True):
        assert only(SAME_IN_A_FINDING, found) == only(SAME_IN_A_FINDING, wanted)
    for found, wanted in zip(new["plan_changes"], old["plan_changes"], strict=True):
        assert only(("unit", "kind"), found) == only(("unit", "kind"), wanted)
    for run, losses in old["loss"].items():
        assert new["loss"][run] == pytest.approx(losses, rel=1e-4)
    if memory := old.get("memory"):
        exact = ("workload", "limit_bytes", "parameters_bytes")
        assert only(exact, new["memory"]) == only(exact, memory)
        # How long a temporary tensor lives depends on the version of torch.
        assert new["memory"]["peak_bytes"] == pytest.approx(memory["peak_bytes"], rel=0.1)
