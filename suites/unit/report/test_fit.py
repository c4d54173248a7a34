"""Every rendering of a `fit` has its table, its config and its code."""

import json

import pytest

from shardcheck import Report
from shardcheck.data.fit import Choice, Cost, Fit, Option
from shardcheck.report.html import to_html
from shardcheck.report.markdown import to_markdown

GIB = 2**30
COST = Cost(3 * GIB, 0, 0, 0, 0.25)
OPTIONS = (
    Option(Choice(2, ("Layer",), False, 2, 4, False, False), COST, 99 * GIB, False, "over"),
    Option(
        Choice(2, ("Layer",), True, 1, 8, True, False), COST, GIB, True, "fails", "<b>new masks"
    ),
    Option(Choice(1, ("Layer",), True, 1, 8, True, False), COST, 7 * GIB, True, "chosen"),
)
FIT = Fit(80 * GIB, 48, OPTIONS, "num_processes: 8\n", "fully_shard(model)\n", "It ran", "out.yaml")
REPORT = Report("a model", "fake", (), 8, fit=FIT)
SHOWN = (
    *("the cheapest of 48 set-ups that fits in 80.0 GiB", "It fits in 7.0 GiB per rank. It ran"),
    *("2 x 4 shards, no reshard", "~99.0 GiB", "FSDP1, reshard, checkpoint", "new masks"),
    *("written to out.yaml", "num_processes: 8", "fully_shard(model)"),
)


@pytest.mark.parametrize("render", [lambda reports: str(reports[0]), to_markdown, to_html])
def test_a_rendering_has_all_of_the_answer(render):
    text = render([REPORT])
    assert [each for each in SHOWN if each not in text] == []


@pytest.mark.parametrize("render", [to_markdown, to_html])
def test_a_failure_is_no_markup(render):
    assert "<b>new" not in render([REPORT])


def test_the_json_has_the_chosen_set_up():
    fit = json.loads(json.dumps(REPORT.to_dict()))["fit"]
    assert fit["chosen"] == fit["options"][2]
    assert (fit["chosen"]["choice"]["version"], fit["config"]) == (1, "num_processes: 8\n")
