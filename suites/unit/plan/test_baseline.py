"""What a baseline file holds, and what is said about one that cannot be used."""

import codecs
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.plans import LAYERED, group
from shardcheck import BadInput
from shardcheck.data.parallelism import Parallelism
from shardcheck.data.plan import NAME_LISTS, ROOT, Plan, Traffic
from shardcheck.options import Workload
from shardcheck.plan.baseline import Baseline, Peak, read, serialize
from shardcheck.plan.changes import plan_changes
from shardcheck.plan.describe import in_tree_order

BASELINE = Baseline(LAYERED, Peak(Workload(seq_len=512, checkpointing=True), 1000, 2000))
TEXT = serialize(BASELINE)

few = st.integers(1, 2)
groups = st.builds(
    group,
    st.sampled_from([ROOT, "head", "layers.*", "layers.{0-1}", "layers.2", "layers.*.mlp"]),
    few,
    few,
    st.sampled_from(["FSDP2 FULL_SHARD", "FSDP1 NO_SHARD"]),
)
plans = st.builds(
    Plan,
    few,
    few,
    st.lists(groups, max_size=3, unique_by=lambda each: each.name).map(in_tree_order),
    collectives=st.none() | st.dictionaries(st.just("all-gather"), st.builds(Traffic, few, few)),
    checkpointed=st.sampled_from([(), ("layers.*",), ("head", "layers.*")]),
    **dict.fromkeys(NAME_LISTS, st.sampled_from([(), ("a.weight",), ("a.weight", "é.bias")])),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("baselines") / "plan.json"


@settings(deadline=None)
@given(plans)
def test_a_plan_is_read_as_it_was_written(path, plan):
    path.write_text(serialize(Baseline(plan)))
    assert read(path) == Baseline(plan)


@settings(deadline=None)
@given(
    plans,
    plans,
    st.sampled_from(["world_size", "units", "collectives", "checkpointed", *NAME_LISTS]),
)
def test_whatever_changes_the_file_is_a_change_of_plan(old, other, field):
    new = Plan(**vars(old) | {field: getattr(other, field)})
    assert bool(plan_changes(old, new)) == (serialize(Baseline(old)) != serialize(Baseline(new)))


def test_the_file_is_sorted_versioned_json():
    document = json.loads(TEXT)
    assert json.dumps(document, indent=2, sort_keys=True) + "\n" == TEXT
    assert document["version"] == 2


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
    ],
    ids=["crlf", "bom", "both", "utf-16"],
)
def test_line_ends_and_byte_order_marks_do_not_matter(path, content):
    path.write_bytes(content)
    assert read(path) == BASELINE


UNUSABLE = {
    "empty": ("", "damaged.*empty"),
    "cut": (TEXT[:200], "damaged"),
    "binary": ("\x89PNG\udcff\0", "damaged"),
    "a-list": ("[1]", "damaged.*'version' is missing"),
    "nested": ("[" * 100_000, "damaged"),
    "wrong-type": (TEXT.replace('"ranks": 2', '"ranks": true'), "damaged.*'ranks' cannot be true"),
    "unknown-key": (TEXT.replace('"memory"', '"memroy"'), "damaged.*'memroy'"),
    "no-checkpointed": (TEXT.replace('"checkpointed": null,', ""), "'checkpointed' is missing"),
    "twice": (TEXT.replace('"ranks": 2,', '"ranks": 2, "ranks": 4,'), "damaged.*occurs twice"),
    "no-margin": (TEXT.replace('percent": 5', 'percent": NaN'), "damaged.*percentage"),
    "bad-workload": (TEXT.replace("512", "-1"), "damaged.*tokens"),
    "conflict": (
        TEXT.replace('  "ranks": 2,', '<<<<<<< HEAD\n"ranks": 2,\n=======\n"ranks": 4,\n>>>>>>> b'),
        "merge-conflict marks, from line \\d+",
    ),
    "newer": ('{"version": 3, "trees": []}', "newer version"),
}


@pytest.mark.parametrize("update", [[], ["--update"]], ids=["check", "update"])
@pytest.mark.parametrize(("text", "said"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_file_exits_2_says_why_and_stays(cli, path, text, said, update):
    content = text.encode(errors="surrogateescape")
    path.write_bytes(content)
    with pytest.raises(BadInput, match=said) as caught:
        read(path)
    result = cli("plan", "--model", "llama", "--baseline", path, *update)
    assert result.exit_code == 2
    assert caught.value.cause in result.stderr
    assert path.read_bytes() == content


def test_a_folder_is_no_baseline(tmp_path):
    with pytest.raises(BadInput, match="not a file"):
        read(tmp_path)


def test_a_huge_file_is_called_too_large_and_not_damaged(path):
    path.write_text(" " * 20_000_000 + TEXT)
    with pytest.raises(BadInput, match=r"too large.*16 MiB"):
        read(path)


def with_mesh(*kinds, **mesh):
    return replace(LAYERED, parallelism=Parallelism(kinds, mesh))


def test_a_changed_mesh_is_a_change(path):
    path.write_text(serialize(Baseline(with_mesh("FSDP2", "TP", tp=2, dp=4))))
    recorded = read(path).plan

    assert plan_changes(recorded, with_mesh("FSDP2", "TP", tp=2, dp=4)) == []
    assert [each.text for each in plan_changes(recorded, with_mesh("FSDP2", dp=8))] == [
        "parallelism FSDP2 x TP to FSDP2",
        "mesh dp=4 x tp=2 to dp=8",
    ]


def test_a_baseline_without_a_mesh_accepts_any(path):
    path.write_text(serialize(Baseline(with_mesh("FSDP2", dp=8))))

    assert path.read_text() == serialize(Baseline(LAYERED))
    assert plan_changes(read(path).plan, with_mesh("FSDP2", "TP", dp=4, tp=2)) == []
