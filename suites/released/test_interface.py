"""What a released version offered is still there. Additions are fine, and removals are not.

Each `interface.json` lists what its commit had, and is never made again.
"""

import dataclasses
import inspect
import json
import pkgutil
import re

import pytest

from fixtures.processes import ROOT

LISTINGS = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted((ROOT / "fixtures" / "released").glob("*/interface.json"))
}
assert LISTINGS


def listed(section):
    return [
        pytest.param(name, entry, id=f"{commit}-{name}")
        for commit, listing in LISTINGS.items()
        for name, entry in listing[section].items()
    ]


each_listing = pytest.mark.parametrize("listing", LISTINGS.values(), ids=LISTINGS.keys())


def assert_takes(function, entry):
    """Every call that the listed parameters allowed must still bind, and to the same names."""
    signature = inspect.signature(function)
    positional, keyword = entry["positional"], entry["keyword"]
    names = [*positional, *keyword]
    by_position = signature.bind(*positional, **{name: name for name in keyword})
    assert {name: by_position.arguments.get(name) for name in names} == {n: n for n in names}
    signature.bind(**dict.fromkeys(names))
    signature.bind(**dict.fromkeys(entry["required"]))
    signature.bind_partial(**dict.fromkeys(entry.get("other_keywords", ())))


@pytest.mark.parametrize(("name", "entry"), listed("imports"))
def test_a_public_name_still_imports_and_takes_its_parameters(name, entry):
    found = pkgutil.resolve_name(name)
    if "positional" in entry:
        assert_takes(found, entry)
    fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
    assert set(entry.get("attributes", ())) <= {*dir(found), *(field.name for field in fields)}


@pytest.mark.parametrize(("module", "names"), listed("__all__"))
def test_a_module_still_exports_its_names(module, names):
    assert set(names) <= set(pkgutil.resolve_name(module).__all__)


def flags_in(help_text):
    """Those that head an entry, and not those that a description mentions."""
    heads = re.findall(r"^  (-\S.*?)(?:  |$)", help_text, re.MULTILINE)
    return {flag for head in heads for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", head)}


@pytest.mark.parametrize(("command", "flags"), listed("commands"))
def test_a_command_still_has_its_flags(command, flags, cli):
    result = cli(*command.split()[1:], "--help")
    assert result.exit_code == 0, result.stderr
    assert set(flags) <= flags_in(result.stdout)


@each_listing
def test_pytest_still_has_the_options_and_markers(listing, pytestconfig):
    wanted = listing["pytest"]
    assert [o for o in wanted["options"] if pytestconfig.getoption(o, ...) is ...] == []
    markers = {re.match(r"\w+", line)[0] for line in pytestconfig.getini("markers")}
    assert set(wanted["markers"]) <= markers


@each_listing
def test_the_baseline_fixture_still_takes_its_parameters(listing, shardcheck_baseline):
    assert_takes(shardcheck_baseline, listing["pytest"]["shardcheck_baseline"])


@each_listing
def test_every_cause_can_still_be_explained(listing, cli):
    assert [cause for cause in listing["causes"] if cli("explain", cause).exit_code != 0] == []
