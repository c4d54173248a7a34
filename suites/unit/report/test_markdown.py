"""The Markdown report, read back through a CommonMark parser with GitHub's tables."""

import html
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fixtures.reports import FAILING, FINDING, PASSING, UNDECIDED, with_every_text
from shardcheck.data.parallelism import Parallelism
from shardcheck.report.html import to_html
from shardcheck.report.markdown import to_markdown
from shardcheck.report.model import Report

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = [
    "<img src=x onerror=alert(1)>",
    "</pre></details><script>x</script>",
    "[a](b) ![c](d) <e:f>",
    "**a** _b_ ~~c~~ __init__",
    "a | b \\| c",
    "# a",
    "- a",
    "1. a",
    "> a",
    "---",
    "&amp; &#65;",
    "``` a",
    "a\\",
]


def rendered(*reports, allowed=()):
    return PARSER.render(to_markdown(reports, allowed))


def words(page):
    return html.unescape(re.sub(r"<[^>]+>", "", page))


def tags(page):
    return re.findall(r"</?(\w+)", page)


def test_the_verdict_and_the_error_with_its_fix_come_first():
    text = words(rendered(FAILING))
    parts = ["FAIL", "nccl on cuda:0 + cuda:1", FINDING.headline, "unsynced-parameter"]
    parts += ["step 1, rank 0, train.py:12", "Fix: call fully_shard(model)", "single-unit"]
    parts += ["not finite", "layers.* added", "the usual choice"]
    parts += ["100.0 GiB", "checkpoint each layer", "Not counted"]
    positions = [text.index(part) for part in parts]
    assert positions == sorted(positions)


def test_a_pass_says_how_close_it_was():
    assert "bit for bit" in to_markdown([PASSING])
    assert "within rounding" in to_markdown([replace(PASSING, exact=False)])
    assert "not compared" in to_markdown([replace(PASSING, fsdp_loss=(), reference_loss=())])


def test_training_is_called_right_only_if_nothing_but_the_baseline_failed():
    stopped = PASSING.with_check("baseline", [replace(FINDING, check="baseline")])
    assert "steps match plain PyTorch" in to_markdown([stopped])
    for report in (replace(stopped, doubts=("?",)), stopped.with_check("finite", [FINDING])):
        assert "steps match plain PyTorch" not in to_markdown([report])


def test_many_runs_are_listed_worst_first_and_only_those_with_news_are_detailed():
    page = rendered(PASSING, UNDECIDED, FAILING, allowed=[replace(FAILING, title="meant")])
    assert "4 runs: 1 fail, 1 inconclusive, 1 pass, 1 allowed to fail" in page
    titles = re.findall(r"<td><code>(policy.py:\w+|meant)", page)
    assert titles == ["policy.py:bad", "policy.py:odd", "policy.py:good", "meant"]
    assert re.findall(r"<h3>.*<code>(.*)</code>", page) == ["policy.py:bad", "policy.py:odd"]


def test_no_runs_are_not_called_a_pass():
    assert to_markdown([]) == "## shardcheck: Nothing was checked\n"


def test_a_huge_summary_stays_under_githubs_limit():
    document = to_markdown([replace(FAILING, output="é" * 100_000)] * 8)
    assert len(document.encode()) < 2**20
    assert "cut short" in document.splitlines()[0]


@pytest.mark.parametrize("text", MARKUP)
def test_a_users_text_stays_text(text):
    plain, marked = (rendered(with_every_text(FAILING, each), PASSING) for each in ("x", text))
    assert tags(marked) == tags(plain)
    assert words(marked).count(text) == words(
        rendered(with_every_text(FAILING, "¤"), PASSING)
    ).count("¤")


@given(st.text("a1 \\`*_[]()<>&;#|~-+=.:!\n\r\x1b\udc80", min_size=1, max_size=12))
def test_no_text_changes_the_structure(text):
    def structure(each):
        report = replace(FAILING, title=each, notes=(f"{each}x",), output=f"x{each}")
        page = PARSER.render(to_markdown([report, PASSING]).encode().decode())
        return [tag for tag in tags(page) if tag != "code"]

    assert structure(text) == structure("x")


def test_a_run_without_a_reference_shows_one_loss_and_its_mesh():
    parallelism = Parallelism(("TP",), {"tp": 2})
    report = Report("train.py", "gloo", ("cpu",), 2, fsdp_loss=(2.0, 1.0), parallelism=parallelism)

    for rendering in (
        str(report),
        to_markdown([report]),
        to_html([report]).partition("</style>")[2],
    ):
        assert "TP, mesh tp=2, 2 ranks" in rendering
        assert not re.search(r"FSDP|[Rr]eference ?[ |]|plain PyTorch", rendering)
