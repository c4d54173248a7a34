"""`--compile` runs torch.compile in the FSDP run, against the eager reference."""

import re
import shutil

import pytest

from fixtures.scripts import FOLDER, check
from fixtures.sharding import Kit
from shardcheck import BadInput, verify
from shardcheck.cli.output import Outputs

slow = pytest.mark.slow


def run(name, *args, compile=True):
    return check("compiled.py", name, *args, steps=2, compile=compile)


def assert_passes_compiled(report, backend="aot_eager"):
    assert report.ok, str(report)
    assert re.search(rf"compiled [1-9]\d* graphs? with {backend}\.", " ".join(report.notes))


@slow
@pytest.mark.parametrize(
    "name", ["graph_pass_is_wrong", pytest.param("operator_hides_its_mutation", marks=slow)]
)
def test_a_fault_that_shows_only_when_compiled_is_blamed_on_that(name):
    report = run(name)

    assert [finding.cause for finding in report.findings] == ["compiled-differs"], str(report)
    assert report.checks["gradients-match"] == "fail"


@slow
def test_their_fixed_twins_pass():
    assert_passes_compiled(run("graph_pass_is_wrong", "--fixed"), "backend")
    assert_passes_compiled(run("operator_hides_its_mutation", "--fixed"))


@slow
def test_a_named_back_end_replaces_the_scripts_own():
    assert_passes_compiled(run("graph_pass_is_wrong", compile="eager"), "eager")


@slow
@pytest.mark.parametrize(
    "name",
    [
        "compiles_in_place",
        "compiles_nothing",
        "compiles_nothing_under_fsdp1",
        "compiles_the_loss_and_the_optimizer",
        "compiles_the_wrapper_of_fsdp1",
        "whole_graphs_of_checkpointed_blocks",
        "written_for_cuda",
    ],
)
def test_a_correct_script_passes(name):
    report = run(name)

    assert_passes_compiled(report)
    assert any("each FSDP unit" in note for note in report.notes) == ("nothing" in name)


@slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.parametrize("name", ["compiles_nothing", "compiles_nothing_in_bf16"])
def test_inductor_draws_and_rounds_as_the_reference_does(name):
    assert_passes_compiled(run(name, compile="inductor"), "inductor")


@slow
@pytest.mark.parametrize(("excess", "verdict"), [("6e-5", "inconclusive"), ("1e-2", "fail")])
def test_a_difference_near_rounding_is_no_proven_fault_of_inductor(excess, verdict):
    assert run("scales_when_compiled", excess).verdict == verdict


def test_a_scenario_that_compiles_nothing_has_its_units_compiled():
    assert_passes_compiled(verify(Kit().scenario(), steps=2, compile=True))


@slow
def test_no_graph_is_no_pass():
    report = run("never_calls_what_it_compiles")

    assert report.verdict == "inconclusive"
    assert report.doubts[0].startswith("Nothing was compiled")


@slow
def test_a_fault_of_fsdp_is_not_blamed_on_the_compiler():
    report = check("faults.py", "local_clip", steps=2, compile=True)

    assert report.causes == ["local-clip"]


@slow
def test_an_unknown_back_end_is_bad_input():
    with pytest.raises(BadInput, match="did you mean inductor"):
        run("compiles_nothing", compile="inductr")


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("run --compile compiled.py a", "auto"),
        ("run --compile inductor compiled.py a", "inductor"),
        ("run --compile mine compiled.py a", "mine"),
        ("run --compile=mine -n 2 compiled.py a", "mine"),
        ("run --compile python compiled.py a", "auto"),
        ("run --compile torchrun compiled.py a", "auto"),
        ("run --compile -m compiled a", "auto"),
        ("run compiled.py --compile inductor", None),
        ("verify --compile toy.py:scenario", "auto"),
        ("verify toy.py:scenario --compile", "auto"),
        ("verify --compile aot_eager --model llama", "aot_eager"),
    ],
)
def test_the_word_after_the_flag_is_a_back_end_only_if_it_looks_like_one(
    line, backend, cli, monkeypatch
):
    jobs = []

    def keep(_, job):
        jobs.append(job)
        raise BadInput("Parsed.", "stop.")

    monkeypatch.chdir(FOLDER)
    monkeypatch.setattr(Outputs, "run_job", keep)
    cli(*line.split())

    assert [job.options.compile for job in jobs] == [backend]
