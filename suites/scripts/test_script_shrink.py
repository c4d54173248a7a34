"""`--shrink` for models that a script builds from a config of its own."""

import pytest

from fixtures.scripts import FOLDER, check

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


def test_a_malformed_override_is_refused(cli):
    result = cli("run", "--shrink-set", "n_layers", FOLDER / "from_config.py")

    assert result.exit_code == 2
    assert "not NAME=VALUE" in result.stderr
