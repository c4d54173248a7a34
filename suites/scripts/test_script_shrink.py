"""`--shrink` for models that a script builds from a config of its own."""

import pytest

from fixtures.scripts import check
from shardcheck import BadInput

slow = pytest.mark.slow


def test_a_dataclass_is_shrunk_and_the_rest_of_the_job_is_not():
    report = check("from_config.py", "by_size", shrink_set={"n_layers": 3, "n_head": 2}, steps=2)

    assert report.ok, str(report)
    assert "ModelArgs(dim=32, n_layers=3, n_heads=4, vocab_size=29)" in report.output
    assert "DataArgs(dim=784, batch_size=64), eval_interval=500) 8" in report.output
    assert report.units == 4  # At full size each block is above the policy's threshold.
    notes = " ".join(report.notes)
    assert "built Transformer with model.dim=32 (was 4096), model.n_heads=4 (was 32)" in notes
    assert "--shrink-set n_head matched no setting of a model. Did you mean n_heads?" in notes


@slow
def test_a_fault_is_found_in_the_tiny_model():
    assert "stale-optimizer" in check("from_config.py", "stale_optimizer", shrink=True).causes


@slow
def test_a_transformers_config_that_the_script_writes_is_shrunk():
    pytest.importorskip("transformers")
    report = check("from_config.py", "llama", shrink_set={"num_hidden_layers": 3}, steps=2)

    assert report.ok, str(report)
    assert report.output.count("32 3 2\n") == 2
    assert any("hidden_size=32 (was 4096)" in note for note in report.notes)


def block(width):
    return 8 * width**2 + 5 * width


def test_a_model_that_the_rules_miss_is_refused_with_its_whole_size_and_its_settings():
    with pytest.raises(BadInput) as refusal:
        check("from_config.py", "unknown_names", shrink=True)

    assert f"it has {80 * (block(8192) + 2 * 8192):,} parameters" in refusal.value.cause
    assert "--shrink-set NAME=VALUE. It was given d=8192, repeats=80" in refusal.value.fix


@slow
@pytest.mark.parametrize(
    ("set_up", "size"),
    [("in_a_loop", 104 << 36), ("on_meta", 50 * (block(1 << 16) + 4096) + 29 * ((2 << 16) + 1))],
)
def test_the_whole_size_is_given_however_the_model_is_built(set_up, size):
    with pytest.raises(BadInput, match=rf"it has {size:,} parameters.*\nFix: add --shrink"):
        check("from_config.py", set_up)


@slow
def test_a_model_that_is_measured_ahead_and_fits_is_built_for_real():
    report = check("from_config.py", "by_size", shrink_set={"dim": 1536}, steps=1)

    assert report.ok, str(report)
    assert report.output.count("ModelArgs(dim=1536") == 1
