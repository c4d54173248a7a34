"""A tensor-parallel model computes the unsharded function, on activations that its ranks share."""

import pytest

from fixtures.scripts import FOLDER, check
from fixtures.versions import needs
from shardcheck import verify_script

slow = pytest.mark.slow


def run(name, *args, **options):
    return check("forward_function.py", name, *args, steps=2, fsdp_optional=True, **options)


def findings_of(report, check):
    return [finding for finding in report.findings if finding.check == check]


def assert_matches(report):
    assert report.checks["forward-matches"] == "pass", str(report)
    assert report.ok, str(report)
    assert not findings_of(report, "forward-matches")


@pytest.mark.parametrize(
    ("name", "layer", "args", "ranks"),
    [
        ("fused_gate", "up", (), 2),
        pytest.param("fused_gate", "up", ("--bf16",), 4, marks=slow),
        pytest.param("bias_not_interleaved", "up", (), 2, marks=slow),
        pytest.param("fused_attention", "fused", (), 4, marks=slow),
        pytest.param("fused_attention", "fused", ("--bf16",), 2, marks=slow),
    ],
)
def test_a_fused_layer_fails_unless_its_rows_were_interleaved(name, layer, args, ranks):
    report = run(name, *args, world_size=ranks)

    (finding,) = findings_of(report, "forward-matches")
    assert (finding.cause, finding.severity) == ("fused-layer-split", "error")
    assert finding.parameters == tuple(f"blocks.{n}.mixer.{layer}.weight" for n in (0, 1))
    assert_matches(run(name, *args, "--fixed", world_size=ranks))


@slow
def test_any_other_change_is_placed_in_the_innermost_module():
    report = run("norm_of_a_shard")

    (finding,) = findings_of(report, "forward-matches")
    assert (finding.cause, finding.severity) == (None, "error")
    assert finding.message.startswith("blocks.0.mixer.inner (RootMeanSquare) computes another")
    assert_matches(run("norm_of_a_shard", "--fixed"))


@slow
def test_a_number_of_heads_that_may_be_a_ranks_own_is_a_warning():
    (finding,) = findings_of(run("heads_left_whole"), "forward-matches")

    assert finding.severity == "warning"
    assert "2 times the heads" in finding.fix
    assert_matches(run("heads_left_whole", "--fixed"))
    (finding,) = findings_of(run("literal_number_of_heads"), "forward-matches")
    assert finding.severity == "warning"


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("sequence_and_loss_parallel_from_meta", 2),
        pytest.param("sequence_and_loss_parallel_from_meta", 4, marks=slow),
        pytest.param("built_with_a_ranks_heads", 2, marks=slow),
        pytest.param("divides_in_forward", 2, marks=slow),
        pytest.param("inputs_split_by_sequence", 2, marks=slow),
        pytest.param("inputs_split_by_sequence", 4, marks=slow),
    ],
)
def test_a_model_that_is_adapted_to_its_shards_matches(name, ranks):
    assert_matches(run(name, world_size=ranks))


@slow
def test_a_model_that_communicates_by_itself_is_skipped_with_the_reason():
    report = run("sums_by_hand")

    assert report.checks["forward-matches"] == "skipped"
    assert any("blocks.0.mixer.inner itself works with other ranks" in n for n in report.notes)


@pytest.mark.parametrize(
    ("name", "cause", "says"),
    [
        ("batches_by_rank", "unshared-batch", "The input of blocks.0.mixer.up"),
        pytest.param("seeds_by_rank", "unshared-activation", "in blocks.0.drop", marks=slow),
    ],
)
def test_an_activation_that_is_declared_replicated_must_be(name, cause, says):
    (finding,) = run(name).findings

    assert finding.cause == cause
    assert says in finding.message
    assert finding.location.file.endswith("forward_function.py")


@slow
@pytest.mark.parametrize("name", ["batches_by_rank", "seeds_by_rank"])
def test_ranks_may_differ_across_the_data_parallel_dimension(name):
    assert_matches(run(name, "--fixed", world_size=4))


@slow
@needs("transformers>=5.27")
def test_a_plan_of_transformers_is_checked_too():
    script, options = FOLDER / "forward_transformers.py", {"steps": 2, "fsdp_optional": True}

    assert "fused-layer-split" in verify_script(script, **options).causes
    assert_matches(verify_script(script, ["--fixed"], **options))
