"""Forum case 3: the CodeGen model that stands still under FSDP."""

import pytest

from fixtures.forum import static_codegen
from fixtures.forum.static_codegen import FLAT, ORIGINAL, PASTED, launched
from shardcheck import verify
from shardcheck.errors import BadInput
from shardcheck.hf.config.reading import read_config

slow = pytest.mark.slow

FIXES = {"original-parameters": (ORIGINAL, True), "optimizer-second": (FLAT, False)}


def fixed(fix, precision):
    config, optimizer_first = FIXES[fix]
    return launched(config, optimizer_first=optimizer_first, precision=precision, world_size=2)


def test_the_pasted_config_is_refused_for_its_quotes_and_its_indentation():
    with pytest.raises(BadInput) as caught:
        read_config(PASTED)
    quotes, indentation = caught.value.cause.splitlines()
    assert quotes.startswith(f"{PASTED}:3: the curly quotes")
    assert indentation.startswith(f"{PASTED}:5: ")
    assert "lost the indentation under `fsdp_config:`" in indentation


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_an_early_optimizer_with_flat_parameters_leaves_the_model_static(ranks):
    report = verify(static_codegen.as_posted, world_size=ranks, steps=3)
    assert report.verdict == "fail"
    errors = [finding.cause for finding in report.findings if finding.severity == "error"]
    assert errors == ["stale-optimizer"]
    assert (report.checks["gradients-arrive"], report.checks["weights-change"]) == ("pass", "fail")


@slow
def test_the_posters_one_process_trains_with_original_parameters():
    report = verify(static_codegen.original_parameters, world_size=1, steps=3)
    assert (report.verdict, report.checks["weights-change"]) == ("pass", "pass")
    assert [(found.check, found.severity) for found in report.findings] == [("sharded", "warning")]


@slow
@pytest.mark.parametrize(
    ("fix", "precision"),
    [
        ("original-parameters", "bf16"),
        pytest.param("original-parameters", "fp32", marks=slow),
        pytest.param("optimizer-second", "bf16", marks=slow),
        pytest.param("optimizer-second", "fp32", marks=slow),
    ],
)
def test_each_fix_is_exact_on_two_ranks(fix, precision):
    report = verify(fixed(fix, precision), steps=3)
    assert (report.verdict, report.exact) == ("pass", True)
    assert {finding.check for finding in report.findings} <= {"config"}


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fix", FIXES)
def test_each_fix_passes_on_three_ranks(fix, precision):
    report = verify(fixed(fix, precision), world_size=3, steps=3)
    assert (report.verdict, report.world_size) == ("pass", 3)
